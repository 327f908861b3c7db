// Runs one compiled program and its exported twin, with no Python: driver WORKSPACE_BYTES SCRATCH_BYTES FILE...
// Each file is an array: the inputs, then the result of each. It is mapped, so that what is written stays.

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

typedef struct Team Team;
typedef void Kernel(void** frame, void* scratch, int64_t task);
struct Team {
  void (*launch)(Team*, Kernel*, void** frame, int64_t tasks);
  void *scratch, *may_go_on;
  int64_t threads;
};

void einkern_run(void** frame, Team* team);

static void launch(Team* team, Kernel* kernel, void** frame, int64_t tasks) {
  for (int64_t task = 0; task < tasks; task++) kernel(frame, team->scratch, task);
}

static void* allocate(const char* bytes) { return aligned_alloc(4096, (atol(bytes) / 4096 + 1) * 4096); }

int main(int count, char** words) {
  void* frame[64] = {0};
  int slot = 0;
  for (int word = 3; word < count; word++) {
    int file = open(words[word], O_RDWR);
    void* array = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (array == MAP_FAILED) return 1;
    frame[slot++] = array;
  }
#if INPUTS == 1
  if (exported(frame[0], frame[2], NULL, 2)) return 1;
#else
  if (exported(frame[0], frame[1], frame[3], NULL, 2)) return 1;
#endif
  frame[INPUTS + 1] = allocate(words[1]);
  einkern_run(frame, &(Team){launch, allocate(words[2]), NULL, 1});
  return 0;
}

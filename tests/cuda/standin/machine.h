// The stand-in GPU, as its driver sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

// Time advances at every launch, block and barrier, so two accesses are ordered if a suitable one lies between them.
struct Access {
  uint32_t time;  // 0 for never
  uint32_t thread;
};

struct History {  // of one byte
  Access write, read, other_read;
};

// Memory, with the history of each byte. Both take up space only where they are touched.
class Region {
 public:
  Region(char* borrowed, size_t size, int device);  // with no memory to borrow, it maps its own
  Region(const Region&) = delete;
  ~Region();

  bool holds(const char* address, size_t count) const { return address >= begin && address + count <= begin + size; }
  History& history(const char* address) const { return histories[address - begin]; }

  char* const begin;
  const size_t size;
  const int device;

 private:
  const bool is_borrowed;
  History* const histories;
};

struct Kernel {
  std::string name;
  void (*run)(const char* parameters, size_t size);
  Region* shared;
};

extern std::map<const char*, Region*> allocations;  // by where they begin
extern std::string fault;                           // the first, which stops the launch

Region* allocation_at(const char* address, size_t count);
void note_host_write(Region& region, const char* address, size_t count);
void launch(const Kernel& kernel, int device, unsigned blocks, unsigned threads, const char* parameters, size_t size);

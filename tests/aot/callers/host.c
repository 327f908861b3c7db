// Loads a plug-in made of net.o, calls it on several threads and unloads it, many times: host PLUGIN

#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    static float x[301 * 256], y[301 * 8];
    for (int n = 0; n < 20; n++) {
        void *plugin = dlopen(words[count - 1], RTLD_NOW);
        int (*network)(int64_t, const float *, float *, void *, int) = dlsym(plugin, "net_network");
        assert(network(301, x, y, 0, 3) == 0);
        assert(dlclose(plugin) == 0 && !dlopen(words[count - 1], RTLD_NOW | RTLD_NOLOAD));
        usleep(1000);  // a worker that was still spinning would now fault
    }
    int status;
    if (fork() == 0) return 0;  // and so would a handler that was left behind
    return wait(&status) < 0 || status;
}

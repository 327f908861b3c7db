// Uses the ops of net.toml as a program would: caller SCENARIO...
// It reads `inputs`, a run of floats that every array is taken from. `values` writes what it computes to stdout.
// Link it with --wrap=malloc and --wrap=pthread_create.

#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

enum { ROWS = 301, CALLERS = 4 };
static float inputs[ROWS * 256], expected[ROWS * 8];
static int allocations, refuses, is_over;

void *__real_malloc(size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_malloc(size_t bytes) {
    __sync_fetch_and_add(&allocations, 1);
    return refuses ? NULL : __real_malloc(bytes);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*work)(void *), void *argument) {
    __sync_fetch_and_add(&allocations, 1);
    return refuses ? 11 : __real_pthread_create(thread, how, work, argument);
}

static int count_threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

// In a workspace of just the size asked for, `skew` bytes off alignment and between guards.
static void require_expected(int threads, size_t skew) {
    float found[ROWS * 8];
    size_t bytes = net_network_workspace(ROWS, threads), guard = 1 << 16;
    unsigned char *memory = __real_malloc(skew + bytes + guard);
    memset(memory, 0xff, skew + bytes + guard);
    assert(net_network(ROWS, inputs, found, memory + skew, threads) == 0);
    assert(memcmp(found, expected, sizeof found) == 0);
    for (size_t n = 0; n < skew + guard; n++) assert(memory[n < skew ? n : n + bytes] == 0xff);
    free(memory);
}

static void expect(void) { assert(net_network(ROWS, inputs, expected, NULL, 1) == 0); }

static void values(void) {
    static float y[ROWS * 8], x_gradient[ROWS * 8], w_gradient[4 * 8];
    const int64_t sizes[] = {0, 1, 37, ROWS};
    for (int n = 0; n < 4; n++) {
        int64_t rows = sizes[n];
        assert(dense(rows, inputs, inputs + 1, 0.7, y, NULL, 0) == 0);
        fwrite(y, sizeof *y, rows * 4, stdout);
        assert(dense_backward(rows, inputs, inputs + 1, 0.7, inputs + 2, x_gradient, w_gradient, NULL, 0) == 0);
        fwrite(x_gradient, sizeof *y, rows * 8, stdout);
        fwrite(w_gradient, sizeof *y, 4 * 8, stdout);
        assert(net_network(rows, inputs, y, NULL, 3) == 0);
        fwrite(y, sizeof *y, rows * 8, stdout);
    }
}

static void statuses(void) {
    const double x[] = {1, 2, 3, 4, 5};
    const int32_t places[] = {3, 0};
    double found[2];
    bool is_large[2];
    assert(net_pick(2, x, places, 1, true, found, is_large, NULL, 0) == 0);
    assert(found[0] == -5 && found[1] == -2 && is_large[0] && !is_large[1]);
    assert(net_pick(2, x, places, 0, false, found, is_large, NULL, 0) == 0 && found[0] == 4);
    assert(net_pick(2, x, places, 2, false, found, is_large, NULL, 0) == EINKERN_FAILED_CHECK);
    assert(net_pick(2, x, places, -1, false, found, is_large, NULL, 0) == EINKERN_FAILED_CHECK);
    const int64_t absurd[] = {-1, INT64_MIN, (1 << 29) + 1, INT64_MAX};
    for (int n = 0; n < 4; n++) {
        assert(net_pick(absurd[n], NULL, NULL, 0, false, NULL, NULL, NULL, 0) == EINKERN_BAD_EXTENT);
        assert(net_pick_workspace(absurd[n], 0) == 0);
    }
    float total;
    assert(net_gram_workspace(1 << 29, 0) == 0 && net_gram(1 << 29, inputs, &total, NULL, 0) == EINKERN_NO_MEMORY);
    refuses = 1;
    assert(net_gram(3, inputs, &total, NULL, 0) == EINKERN_NO_MEMORY);
    refuses = 0;
    for (int status = -1; status <= EINKERN_FAILED_CHECK + 1; status++) puts(net_pick_error(status));
}

static void workspaces(void) {
    expect();
    const int threads[] = {1, 6, 2, 0, 7, -1, 3};
    for (size_t skew = 0; skew < 70; skew++) require_expected(threads[skew % 7], skew);
}

static void nothing_is_allocated(void) {
    static float y[ROWS * 8];
    void *workspace = malloc(net_network_workspace(ROWS, 4));
    assert(net_network(0, inputs, y, workspace, 4) == 0);
    int before = allocations;
    for (int n = 0; n < 12; n++) assert(net_network(ROWS, inputs, y, workspace, 1 + n % 4) == 0);
    assert(allocations == before);
    free(workspace);
}

static void one_thread_starts_none(void) {
    expect();
    assert(count_threads() == 1);
}

static void no_threads_to_be_had(void) {
    expect();
    refuses = 1;
    require_expected(4, 0);
}

static void rounding(void) {
    expect();
    fesetround(FE_UPWARD);
    require_expected(1, 0);
    require_expected(3, 0);
    assert(fegetround() == FE_UPWARD);
}

static void *call_first(void *found) {
    assert(net_network(ROWS, inputs, found, NULL, 3) == 0);
    return NULL;
}

static void *call_until_over(void *seed) {
    for (size_t n = (size_t)seed; n < 60 || !__atomic_load_n(&is_over, __ATOMIC_RELAXED); n++) {
        require_expected(1 + n * 7 % 5, 0);
    }
    return NULL;
}

static void many_callers(void) {
    static float found[CALLERS][ROWS * 8];
    pthread_t callers[CALLERS];
    for (size_t n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, call_first, found[n]);
    for (size_t n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
    expect();
    for (size_t n = 0; n < CALLERS; n++) assert(memcmp(found[n], expected, sizeof expected) == 0);
    is_over = 1;
    for (size_t n = 0; n < CALLERS; n++) pthread_create(&callers[n], NULL, call_until_over, (void *)n);
    for (size_t n = 0; n < CALLERS; n++) pthread_join(callers[n], NULL);
}

static void forks(void) {
    pthread_t caller;
    expect();
    pthread_create(&caller, NULL, call_until_over, NULL);
    for (int n = 0; n < 20; n++) {
        usleep(300 * n);
        if (fork() == 0) {
            require_expected(3, 0);
            assert(count_threads() == 3);
            exit(0);
        }
        int status;
        assert(wait(&status) > 0 && status == 0);
    }
    __atomic_store_n(&is_over, 1, __ATOMIC_RELAXED);
    pthread_join(caller, NULL);
}

static void signals_stay_with_the_program(void) {
    sigset_t wanted;
    int found;
    expect();
    require_expected(3, 0);
    pthread_sigmask(SIG_BLOCK, NULL, &wanted);
    assert(!sigismember(&wanted, SIGTERM));
    sigaddset(&wanted, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGTERM);
    assert(sigwait(&wanted, &found) == 0 && found == SIGTERM);
}

static void leave(int signal) { exit(signal != SIGALRM); }

static void exit_during_a_call(void) {
    static float y[ROWS * 8];
    void *workspace = malloc(net_network_workspace(ROWS, 3));
    net_network(ROWS, inputs, y, workspace, 3);
    signal(SIGALRM, leave);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
    for (;;) net_network(ROWS, inputs, y, workspace, 3);
}

#define SCENARIO(name) \
    if (strcmp(words[word], #name) == 0 && ++ran) name()

int main(int count, char **words) {
    FILE *file = fopen("inputs", "rb");
    assert(fread(inputs, sizeof inputs, 1, file) == 1);
    fclose(file);
    int ran = 1;
    for (int word = 1; word < count; word++) {
        SCENARIO(values);
        SCENARIO(statuses);
        SCENARIO(workspaces);
        SCENARIO(nothing_is_allocated);
        SCENARIO(one_thread_starts_none);
        SCENARIO(no_threads_to_be_had);
        SCENARIO(rounding);
        SCENARIO(many_callers);
        SCENARIO(forks);
        SCENARIO(signals_stay_with_the_program);
        SCENARIO(exit_during_a_call);
    }
    return ran != count;
}

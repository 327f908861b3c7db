// The caller that from_c.py times. It prints the time of its first result, and then obeys a letter on each line:
// r, p, d and h time a burst of ResNet-18 or of a perceptron, m gives the peak memory, and w the workspace.

#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "served.h"

enum { IN = 16, HIDDEN = 32, OUT = 4, MOST_TIMES = 4096 };

static float image[3 * 224 * 224], logits[1000];
static float row[IN], first[IN * HIDDEN], second[HIDDEN * HIDDEN], third[HIDDEN * OUT], answer[OUT];
static void *workspace;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int resnet(void) { return served_network(image, logits, workspace, 0); }
static int perceptron(void) { return served_perceptron(row, first, second, third, answer, workspace, 0); }
static int any_rows(void) { return served_any_rows(1, row, first, second, third, answer, workspace, 0); }

static inline void layer(const float *restrict x, const float *restrict w, int in, int out, float *restrict y) {
    for (int j = 0; j < out; j++) y[j] = 0;
    for (int i = 0; i < in; i++)
        for (int j = 0; j < out; j++) y[j] += x[i] * w[i * out + j];
}

static int by_hand(void) {
    float a[HIDDEN], b[HIDDEN];
    layer(row, first, IN, HIDDEN, a);
    for (int j = 0; j < HIDDEN; j++) a[j] = tanhf(a[j]);
    layer(a, second, HIDDEN, HIDDEN, b);
    for (int j = 0; j < HIDDEN; j++) b[j] = tanhf(b[j]);
    layer(b, third, HIDDEN, OUT, answer);
    return 0;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

// As `timing.burst`, but each time is that of so many calls.
static double burst(int (*volatile call)(void), int calls) {
    static double times[MOST_TIMES];
    int count = 0;
    call();
    for (double deadline = now() + 0.05; count < 2 || (now() < deadline && count < MOST_TIMES); count++) {
        double start = now();
        for (int n = 0; n < calls; n++)
            if (call()) exit(1);
        times[count] = (now() - start) / calls;
    }
    qsort(times, count, sizeof *times, ascending);
    return (times[count / 2] + times[(count - 1) / 2]) / 2;
}

static double peak_bytes(void) {
    char line[256];
    double kilobytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %lf", &kilobytes);
    fclose(status);
    return 1024 * kilobytes;
}

static void load(FILE *file, void *array, size_t bytes) {
    if (fread(array, bytes, 1, file) != 1) exit(1);
}

int main(void) {
    FILE *inputs = fopen("inputs", "rb");
    load(inputs, image, sizeof image), load(inputs, row, sizeof row), load(inputs, first, sizeof first);
    load(inputs, second, sizeof second), load(inputs, third, sizeof third);
    size_t bytes = served_network_workspace(0);
    workspace = malloc(bytes);
    if (resnet()) return 1;
    printf("%.9f\n", now());
    for (char letter; !fflush(stdout) && scanf(" %c", &letter) == 1;) {
        printf("%.9g\n", letter == 'r'   ? burst(resnet, 1)
                         : letter == 'p' ? burst(perceptron, 1000)
                         : letter == 'd' ? burst(any_rows, 1000)
                         : letter == 'h' ? burst(by_hand, 1000)
                         : letter == 'm' ? peak_bytes()
                                         : bytes);
    }
    FILE *outputs = fopen("outputs", "wb");
    fwrite(logits, sizeof logits, 1, outputs);
    return fclose(outputs);
}

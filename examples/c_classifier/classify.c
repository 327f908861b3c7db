// Prints the five likeliest classes of a picture: classify IMAGE.ppm LABELS.txt

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "network.h"

enum { CLASSES = 1000, SHOWN = 5, LONGEST_LABEL = 256, LONGEST_SIDE = 1 << 16 };

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "classify: %s: %s\n", subject, problem);
    exit(1);
}

// The next number in the header, or 0. Editors put comments between them.
static int64_t read_number(FILE *file) {
    char mark = 0;
    while (fscanf(file, " %c", &mark) == 1 && mark == '#') {
        while (fscanf(file, "%c", &mark) == 1 && mark != '\n') continue;
    }
    ungetc(mark, file);
    int64_t number;
    return fscanf(file, "%6" SCNd64, &number) == 1 && number > 0 && number <= LONGEST_SIDE ? number : 0;
}

static uint8_t *read_picture(const char *path, int64_t *height, int64_t *width) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot be opened");
    if (fgetc(file) != 'P' || fgetc(file) != '6' || !(*width = read_number(file)) || !(*height = read_number(file)) ||
        read_number(file) != 255) {
        fail(path, "is not a binary PPM file with 8 bits a colour");
    }
    fgetc(file);
    size_t bytes = (size_t)(*height * *width * 3);
    uint8_t *pixels = malloc(bytes);
    if (!pixels || fread(pixels, 1, bytes, file) != bytes) fail(path, "is cut short, or too large");
    fclose(file);
    return pixels;
}

static void read_labels(const char *path, char labels[CLASSES][LONGEST_LABEL]) {
    FILE *file = fopen(path, "r");
    if (!file) fail(path, "cannot be opened");
    for (int n = 0; n < CLASSES; n++) {
        if (!fgets(labels[n], LONGEST_LABEL, file)) fail(path, "must have a line for each of 1000 classes");
        labels[n][strcspn(labels[n], "\r\n")] = 0;
    }
    fclose(file);
}

int main(int count, char **words) {
    static char labels[CLASSES][LONGEST_LABEL];
    if (count != 3) fail("usage", "classify IMAGE.ppm LABELS.txt");
    int64_t height, width;
    uint8_t *pixels = read_picture(words[1], &height, &width);
    read_labels(words[2], labels);

    // A program that classifies many pictures would keep a workspace of network_chances_workspace() bytes.
    float chances[CLASSES];
    int status = network_chances(height, width, pixels, chances, NULL, 0);
    if (status) fail(words[1], network_chances_error(status));
    free(pixels);

    for (int place = 0; place < SHOWN; place++) {
        int best = 0;
        for (int n = 1; n < CLASSES; n++) best = chances[n] > chances[best] ? n : best;
        printf("%5.1f%%  %s\n", 100 * chances[best], labels[best]);
        chances[best] = -1;
    }
    return 0;
}

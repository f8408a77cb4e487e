#include "recording.h"

#include <stdio.h>
#include <stdlib.h>

const recording *read_recording(const char *preset, const char *written, int depth)
{
    static recording made;
    char path[500];
    const char *data = getenv("FPJIT_TEST_DATA");
    snprintf(path, sizeof path, "%s/tensor-cores/%s.%s.txt", data ? data : "../shared/data", preset,
             written);
    FILE *file = fopen(path, "r");
    if (!file)
        cr_skip_test("%s is not there", path);
    const format *f = &spec_named(written)->value.element;
    made = (recording){reference_format_of(f), f->bits, depth};
    for (int i = 0; i < CASES * (2 * depth + 2); i++) {
        char word[16];
        cr_assert_eq(fscanf(file, "%15s", word), 1);
        made.words[i / (2 * depth + 2)][i % (2 * depth + 2)] = (uint32_t)strtoul(word, NULL, 16);
    }
    fclose(file);
    return &made;
}

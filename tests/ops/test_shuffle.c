/* fpjit_shuffle_bits against a loop over single bits, for each instruction set that runs here. */
#include "harness.h"

#include <stdlib.h>

static uint32_t next_number(uint32_t *state)
{
    *state = *state * 1664525 + 1013904223;
    return *state >> 8;
}

static int bit_of(const fpjit_records *arrays, size_t record, size_t bit)
{
    for (; bit >= 8 * arrays->record_bytes; arrays++)
        bit -= 8 * arrays->record_bytes;
    return ((const uint8_t *)arrays->data)[record * arrays->record_bytes + bit / 8] >> bit % 8 & 1;
}

/* The arrays have exactly their size, so that a sanitizer sees any access beyond. */
static void check_random_order(fpjit_context *context, const size_t *sizes, size_t records)
{
    uint32_t state = (uint32_t)records;
    fpjit_records arrays[4];
    for (int i = 0; i < 4; i++) {
        arrays[i] = (fpjit_records){malloc(records * sizes[i]), sizes[i]};
        for (size_t at = 0; at < records * sizes[i]; at++)
            ((uint8_t *)arrays[i].data)[at] = (uint8_t)next_number(&state);
    }
    uint16_t origins[8 * FPJIT_MOST_RECORD_BYTES];
    size_t bits = 8 * (sizes[2] + sizes[3]);
    for (size_t i = 0; i < bits; i++)
        origins[i] = (uint16_t)(next_number(&state) % (8 * (sizes[0] + sizes[1])) +
                                (next_number(&state) % 3 ? 0 : FPJIT_INVERTED));
    fpjit_shuffle shuffle = {sizeof shuffle, arrays, arrays + 2, 2, 2, origins};
    fpjit_error error;
    cr_assert_eq(fpjit_shuffle_bits(context, &shuffle, records, &error), FPJIT_OK, "%s",
                 error.message);
    size_t wrong = 0;
    for (size_t record = 0; record < records; record++)
        for (size_t i = 0; i < bits; i++)
            wrong +=
                bit_of(arrays + 2, record, i) !=
                (bit_of(arrays, record, origins[i] % FPJIT_INVERTED) ^ origins[i] / FPJIT_INVERTED);
    cr_expect_eq(wrong, 0);
    for (int i = 0; i < 4; i++)
        free(arrays[i].data);
}

Test(shuffle, any_order_of_bits)
{
    static const char *const cpus[] = {NULL, "x86-64-v3", "x86-64"};
    for (size_t i = 0; i < sizeof cpus / sizeof *cpus; i++) {
        fpjit_context_options options = {sizeof options, 2, cpus[i], .no_disk_cache = true};
        fpjit_context *context = NULL;
        if (fpjit_context_create(&options, &context, NULL) != FPJIT_OK) {
            cr_assert(cpus[i]);
            continue;
        }
        check_random_order(context, (size_t[]){1, 2, 1, 1}, 150001);
        check_random_order(context, (size_t[]){17, 1, 2, 3}, 3);
        check_random_order(context, (size_t[]){3, 200, 1, 2}, 9);
        check_random_order(context, (size_t[]){1, 1, 70, 1}, 5);
        fpjit_context_free(context);
    }
}

Test(shuffle, a_mistake_is_refused)
{
    fpjit_context *context = must_create_context(NULL, 1);
    uint8_t memory[8] = {0};
    uint16_t origins[8] = {0};
    fpjit_records source = {memory, 1}, target = {memory + 4, 1};
    fpjit_shuffle shuffle = {sizeof shuffle, &source, &target, 1, 1, origins};
    cr_expect_eq(fpjit_shuffle_bits(context, &shuffle, 0, NULL), FPJIT_OK);
    cr_expect_eq(fpjit_shuffle_bits(context, &shuffle, 4, NULL), FPJIT_OK);
    cr_expect_eq(fpjit_shuffle_bits(context, &shuffle, 5, NULL), FPJIT_ERROR_BUFFER);
    origins[7] = 8;
    cr_expect_eq(fpjit_shuffle_bits(context, &shuffle, 4, NULL), FPJIT_ERROR_ARGUMENT);
    source.record_bytes = FPJIT_MOST_RECORD_BYTES + 1;
    cr_expect_eq(fpjit_shuffle_bits(context, &shuffle, 0, NULL), FPJIT_ERROR_ARGUMENT);
    fpjit_context_free(context);
}

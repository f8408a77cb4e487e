/* The same values in another layout. */
#include "files/roles.h"
#include "files/writing/writer.h"

#include <stdlib.h>

static bool list_results(tensor_file *input, const destination *to, named_tensor *results,
                         size_t *sources, size_t *count, fpjit_error *error)
{
    for (const named_tensor *t = input->tensors; t < input->tensors + input->count; t++) {
        if (to->container != INTO_GGUF && t->storage && !check_decodable(t, error))
            return REFUSE_IN(error, "tensor '%s'", t->name);
        if (destination_drops(to, t))
            continue;
        sources[*count] = (size_t)(t - input->tensors);
        results[(*count)++] = result_as_it_is(t);
    }
    return to->container != INTO_NPY || (*count == 1 && !results->is_quantized) ||
           REFUSE(error, "a .npy file holds one ordinary tensor; write a .safetensors file");
}

bool checkpoint_convert(tensor_file *input, const destination *to, size_t *bytes,
                        fpjit_error *error)
{
    named_tensor *results = calloc(input->count + 1, sizeof *results);
    size_t *sources = calloc(input->count + 1, sizeof *sources), count = 0;
    writer w = {0};
    bool done = ((results && sources) || REFUSE_MEMORY(error)) && roles_assign(input, error) &&
                list_results(input, to, results, sources, &count, error) &&
                writer_open(&w, to, results, count, error);
    for (size_t i = 0; done && i < count; i++)
        done = writer_begin(&w, i, error) &&
               writer_copy(&w, i, input, &input->tensors[sources[i]], error) &&
               writer_finish(&w, i, error);
    done = json_had_memory(done, error) && writer_commit(&w, error);
    *bytes = writer_bytes(&w);
    writer_close(&w);
    free(results);
    free(sources);
    return done;
}

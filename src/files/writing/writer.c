#include "files/writing/writer.h"

#include <stdlib.h>

/* As in transformers. */
static const uint64_t usual_shard_bytes = 5000000000;

/* ---- Safetensors, alone or as a folder's shards ---- */

/* In compressed-tensors, the named ones of the stored tensors are what the file holds. */
static bool create_shard(writer *w, const char *path, size_t first, size_t end,
                         const json_t *metadata, fpjit_error *error)
{
    output_file *out = &w->files[w->file_count++];
    if (!w->stored)
        return safetensors_create(out, path, w->tensors + first, end - first, metadata, error);
    named_tensor *all = w->stored + first * MOST_STORED, *last = w->stored + end * MOST_STORED;
    named_tensor *named = calloc((size_t)(last - all) + 1, sizeof *named);
    size_t count = 0;
    for (const named_tensor *t = all; named && t < last; t++)
        if (t->name)
            named[count++] = *t;
    bool done =
        named ? safetensors_create(out, path, named, count, metadata, error) : REFUSE_MEMORY(error);
    for (named_tensor *t = last; done && t-- > all;)
        if (t->name)
            t->view = named[--count].view;
    free(named);
    return done;
}

static bool create_shards(writer *w, fpjit_error *error)
{
    char *path = folder_waiting_path(&w->to, error);
    /* transformers refuses a file that does not say which library it is for. */
    json_t *metadata = json_pack("{s:s}", "format", "pt");
    bool done =
        path && ((metadata && (!w->to.metadata ||
                               json_object_update(metadata, (json_t *)w->to.metadata) == 0)) ||
                 REFUSE_MEMORY(error));
    uint64_t limit = w->to.shard_bytes ? w->to.shard_bytes : usual_shard_bytes;
    for (size_t first = 0, end = 0; done && (first < w->count || !w->file_count); first = end) {
        for (uint64_t bytes = 0; end < w->count; w->homes[end++] = w->file_count) {
            bytes += tensor_bytes(&w->tensors[end].view);
            if (bytes > limit && end > first)
                break;
        }
        done = create_shard(w, path, first, end, metadata, error);
    }
    json_decref(metadata);
    free(path);
    return done;
}

static bool describe_own_layout(writer *w, fpjit_error *error)
{
    bool has_codes = false;
    for (const named_tensor *t = w->tensors; t < w->tensors + w->count; t++)
        has_codes |= t->is_quantized && !dtype_of_spec(t->spec);
    if (!has_codes)
        return true;
    w->config = json_pack("{s:s, s:i, s:s*}", "quant_method", LAYOUT_OWN, "version", FOLDER_VERSION,
                          "activations", w->to.activations);
    return w->config || REFUSE_MEMORY(error);
}

bool writer_open(writer *w, const destination *to, named_tensor *tensors, size_t count,
                 fpjit_error *error)
{
    *w = (writer){*to, tensors, count, calloc(count + 1, sizeof *w->files),
                  .homes = calloc(count + 1, sizeof *w->homes)};
    if (!w->files || !w->homes)
        return REFUSE_MEMORY(error);
    for (named_tensor *t = tensors; t < tensors + count; t++)
        if (!tensor_measure(t, error) || !destination_holds(to, t, error))
            return REFUSE_IN(error, "tensor '%s'", t->name);
    switch (to->container) {
    case INTO_NPY:
        return npy_create(&w->files[w->file_count++], to->path, tensors, error);
    case INTO_GGUF:
        return gguf_create(w, error);
    case INTO_FOLDER:
        return (to->is_compressed ? compressed_plan : describe_own_layout)(w, error) &&
               create_shards(w, error);
    case INTO_SAFETENSORS:
        break;
    }
    return create_shard(w, to->path, 0, count, to->metadata, error);
}

/* ---- Each tensor ---- */

bool writer_begin(writer *w, size_t index, fpjit_error *error)
{
    named_tensor *t = &w->tensors[index];
    if (!w->stored)
        return true;
    if (!t->spec || dtype_of_spec(t->spec)) {
        t->view.codes.data = w->stored[index * MOST_STORED].view.codes.data;
        return true;
    }
    w->staged = calloc(planes_place(&t->view, NULL), 1);
    planes_place(&t->view, w->staged);
    return w->staged || REFUSE_MEMORY(error);
}

bool writer_finish(writer *w, size_t index, fpjit_error *error)
{
    bool done = !w->staged ||
                (w->to.container == INTO_GGUF ? gguf_store : compressed_store)(w, index, error) ||
                REFUSE_IN(error, "tensor '%s'", w->tensors[index].name);
    free(w->staged);
    w->staged = NULL;
    output_file *home = &w->files[w->homes[index]];
    for (size_t i = 0; i < (w->stored ? MOST_STORED : 1); i++)
        output_release(home, w->stored ? &w->stored[index * MOST_STORED + i].view
                                       : &w->tensors[index].view);
    return done;
}

named_tensor result_as_it_is(const named_tensor *t)
{
    named_tensor result = *t;
    if (!t->is_quantized && t->dtype)
        result.spec = NULL;
    return result;
}

bool writer_copy(writer *w, size_t index, const tensor_file *input, named_tensor *source,
                 fpjit_error *error)
{
    const fpjit_tensor *result = &w->tensors[index].view;
    /* Safetensors' own narrow types are one stream, with no padding after a row. */
    if (!source->is_quantized && source->dtype)
        return tensor_file_read(input, source->entry.data, result->codes.bytes, result->codes.data,
                                error);
    /* The raw bytes of a .npy file are packed by a cast, even if they keep their format. */
    return source->is_quantized
               ? tensor_file_copy(input, source, w->to.context, result, error)
               : !fpjit_quantize(w->to.context, &source->view, result, NULL, error);
}

/* ---- The end ---- */

bool writer_commit(writer *w, fpjit_error *error)
{
    if (w->inverted)
        destination_note(&w->to,
                         "%zu tensor scales became divisors, which moves some values by about one "
                         "part in ten million",
                         w->inverted);
    return w->to.container == INTO_FOLDER ? folder_commit(w, error)
                                          : output_commit(w->files, error);
}

size_t writer_bytes(const writer *w)
{
    size_t bytes = 0;
    for (size_t i = 0; i < w->file_count; i++)
        bytes += w->files[i].contents.bytes;
    return bytes;
}

void writer_close(writer *w)
{
    for (size_t i = 0; i < w->file_count; i++)
        output_close(&w->files[i]);
    free(w->files);
    free(w->homes);
    free(w->stored);
    free(w->staged);
    json_decref(w->config);
    json_decref(w->strings);
    json_decref(w->fused);
    *w = (writer){0};
}

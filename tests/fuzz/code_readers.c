/* The readers of machine code. What they load is never run. */
#include "readers.h"

#include "os/object.h"
#include "runtime/bundle.h"

void read_object(const char *data, size_t length)
{
    for (size_t functions = 1; functions < 4; functions++) {
        loaded_object o = {0};
        if (object_load(data, length, length % 2 ? NULL : "table", functions, &o,
                        &(fpjit_error){0}) == FPJIT_OK)
            require((uintptr_t)o.table - (uintptr_t)o.memory < o.bytes &&
                    *(const uintptr_t *)o.table - (uintptr_t)o.memory < o.bytes);
        object_unload(&o);
    }
}

/* Its size, fingerprint and checksum are put right first, or no change would get past them. */
void read_bundle(const char *data, size_t length)
{
    static const char program[] = "%x = input f32; %y = gemm %x, %x; output %y";
    bundle_header *header = malloc(length + sizeof *header);
    require(header);
    memcpy(header, data, length);
    size_t start = offsetof(bundle_header, target_count);
    header->bytes = length;
    memcpy(header->fingerprint, source_fingerprint, sizeof header->fingerprint);
    header->checksum =
        digest_extend((digest){0}, (char *)header + start, length > start ? length - start : 0);
    fpjit_context *context = NULL;
    fpjit_graph *graph = NULL;
    fpjit_kernel *kernel = NULL;
    fpjit_context_options options = {sizeof options, 1, .no_disk_cache = true, .bundle = header,
                                     .bundle_bytes = length};
    if (fpjit_context_create(&options, &context, &(fpjit_error){0}) == FPJIT_OK &&
        fpjit_graph_parse(program, sizeof program - 1, &graph, NULL) == FPJIT_OK)
        fpjit_prepare(context, graph, NULL, &kernel, &(fpjit_error){0});
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
    free(header);
}

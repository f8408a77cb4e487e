/* fpjit info --plot: a picture of a format, over a tensor of a file. */
#include "cli/cli.h"
#include "fpjit_sweep.h"

static bool print_svg(FILE *stream, const void *svg, fpjit_error *error)
{
    (void)error;
    fputs(svg, stream);
    return true;
}

static const named_tensor *open_tensor(invocation *call, tensor_file *file)
{
    const char *path = option_value(call, "over"), *name = option_value(call, "tensor");
    if (!open_input(call, path, option_value(call, "plot"), OUTPUT_OTHER, file))
        return NULL;
    const named_tensor *t = name               ? tensor_file_find(file, name)
                            : file->count == 1 ? file->tensors
                                               : NULL;
    if (!t && name)
        error_write(&call->error, FPJIT_ERROR_ARGUMENT, "%s has no tensor named '%.120s'", path,
                    name);
    else if (!t)
        error_write(&call->error, FPJIT_ERROR_ARGUMENT,
                    "%s has %zu tensors; choose one with --tensor NAME", path, file->count);
    else if (!t->storage && (!tensor_is_real(t) || !t->spec))
        error_write(&call->error, FPJIT_ERROR_ARGUMENT, "'%.120s' is %s, not real numbers", t->name,
                    t->dtype->name);
    else if (check_decodable(t, &call->error) || REFUSE_IN(&call->error, "tensor '%s'", t->name))
        return load_input(call, file, t) ? t : NULL;
    return NULL;
}

bool plot_format(invocation *call, const fpjit_spec *spec)
{
    const char *path = option_value(call, "plot"), *over = option_value(call, "over");
    if (!over && (option_value(call, "tensor") || option_value(call, "from")))
        return MISUSE(call, "--tensor and --from need --over FILE");
    if (!path)
        return !over || MISUSE(call, "--over needs --plot FILE.svg");
    if (!path_ends_in(path, ".svg"))
        return MISUSE(call, "--plot needs a name that ends in .svg, not '%s'", path);
    tensor_file file = {0};
    const named_tensor *t = over ? open_tensor(call, &file) : NULL;
    fpjit_plot_options options = {sizeof options, t ? &t->view : NULL, t ? t->name : NULL};
    char *svg = NULL;
    bool done = (t || !over) && call_context(call) &&
                fpjit_plot_format(call->context, spec, &options, &svg, &call->error) == FPJIT_OK &&
                output_print(path, print_svg, svg, &call->error);
    fpjit_free(svg);
    tensor_file_close(&file);
    return done;
}

/* The folder that save_pretrained writes for a packed model. Each weight's planes are entries of
 * its state dict, with a row for each output, and the config has its spec and its kind of layer. */
#include "files/layouts/layout.h"

static const packing packings[] = {{{{""}, {".spec"}}}, {{{NULL}}}};

/* A folder of quantized files has no records, and says only how activations round. */
static bool prepare(stored_layer *all, fpjit_error *error)
{
    if (config_integer(all->config, "version", 0) > FOLDER_VERSION)
        return REFUSE(error, "its config is of a later version, and needs a newer fpjit");
    const char *common = config_text(all->config, "activations", NULL);
    json_t *records = json_object_get(all->config, "tensors");
    for (void *at = json_object_iter(records); at; at = json_object_iter_next(records, at)) {
        const json_t *record = json_object_iter_value(at);
        const json_t *rounding = json_object_get(record, "activations");
        const char *own = config_text(rounding, "spec", "");
        common = common ? common : own;
        /* A plain rounding has only a spec and a seed. */
        all->file->rounds_more |= strcmp(common, own) != 0 || json_object_size(rounding) > 2;
        if (json_object_get(record, "weights"))
            return REFUSE(error,
                          "'%.120s' is saved as floats that round when they are used; pack it",
                          json_object_iter_key(at));
    }
    if (!common || !*common || all->file->rounds_more)
        return true;
    all->file->activations = tensor_file_keep(all->file, json_string(common), error);
    return all->file->activations;
}

static bool name_planes(stored_layer *l, fpjit_error *error)
{
    static const char *const usual[PART_COUNT] = {"codes", "scale_codes", "zeros", "tensor_scale"};
    fpjit_spec *spec = NULL;
    if (!tensor_file_spec(l->file, l->spec, &spec, error))
        return false;
    bool done = true, is_written = spec_info(spec).definition;
    l->bits = (int)plane_info(spec, PART_CODES).bits;
    for (part p = 0; done && p < PART_COUNT && (is_written ? plane_info(spec, p).name : usual[p]);
         p++) {
        json_t *ending = is_written ? json_sprintf(".planes.%s", plane_info(spec, p).name)
                                    : json_sprintf(".%s", usual[p]);
        l->packing.planes[p] =
            (plane_rule){tensor_file_keep(l->file, ending, error), .is_shaped = true};
        done = l->packing.planes[p].ending;
    }
    fpjit_spec_free(spec);
    return done;
}

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *record = json_object_get(json_object_get(l->config, "tensors"), l->name);
    const char *kind = config_text(record, "layer", "");
    l->spec = config_text(record, "spec", NULL);
    if (!l->spec || !json_object_get(record, "shape"))
        return REFUSE(error, "its config lacks its spec or its shape; open the folder with "
                             "from_pretrained, and save it again");
    layer_take(l, ".spec");
    l->stored_bytes = 0;
    l->is_turned = strstr(kind, "transposed");
    if (!name_planes(l, error) || !shape_read(json_object_get(record, "shape"), &l->shape, error))
        return false;
    int64_t rows = 0, columns = 0;
    if (!shape_fold(&l->shape, &rows, &columns, error))
        return false;
    if (strstr(kind, "convolution") && l->shape.rank > 2 && rows > 0)
        l->columns = rows / l->shape.sizes[0] * columns;
    return l->shape.rank > 0 || REFUSE(error, "it has no axes");
}

const method packed_model_method = {WORDS("fpjit"), packings, WORDS(".spec"), prepare, describe};

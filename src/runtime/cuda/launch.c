/* Puts a run on the caller's stream. Nothing here allocates, loads or waits, so it can be captured.
 *
 * The workspace holds the stored values, each with its copies for all members of a batch, and then
 * the counters and totals of a narrow product's stripes. */
#include "base/numbers.h"
#include "codegen/cuda/mma.h"
#include "runtime/cuda/gpu.h"
#include "runtime/run.h"

enum { LONGEST_GRID_SIDE = 65535 /* Of its y and z. */ };

#define LONGEST_MAPPED_STRIDE (INT64_C(1) << 40)

typedef struct launcher {
    const bound_run *run;
    const pass_list *passes;
    const cuda_driver *driver;
    CUstream stream;
    uintptr_t workspace, stripes;
    int64_t starts[MOST_STORAGES + 1]; /* Of each stored value, and then their end. */
} launcher;

/* The kernel's argument ends with the run's words, straight after the planes that it has. */
typedef struct launch {
    unsigned grid[3];
    launch_stripes stripes;
    launch_sizes sizes;
    launch_plane planes[MOST_STEP_PLANES];
    uint32_t room_for_words[MOST_WORDS];
} launch;

typedef struct launch_batch {
    launch_members members;
    launch_move moves[MOST_STEP_PLANES];
} launch_batch;

/* The last argument of a wgmma kernel. */
typedef struct tensor_maps {
    CUtensorMap maps[2];
    uint32_t is_mapped[2];
} tensor_maps;

static int64_t depth_of(const cuda_step *step, const extent *shapes)
{
    return step->gemm ? frame_shape(&step->terms, shapes).columns : 0;
}

/* The work of a tensor-core skeleton: tiles of the result, and of K. */
static extent count_tiles(const cuda_step *step, const extent *shapes)
{
    extent tile = {step->schedule.region.rows * step_layout(step)->slices,
                   step->schedule.region.columns};
    extent tiles = extent_grid(frame_shape(&step->frame, shapes), tile);
    return (extent){saturating_multiply(tiles.rows, tiles.columns),
                    max64(1, divide_up(depth_of(step, shapes), step_layout(step)->depth))};
}

/* At most. It is 0 if each thread block takes one whole tile, as in a batch, whose members fill the
 * GPU. */
static int64_t count_stripes(const fpjit_kernel *kernel, const cuda_step *step,
                             const extent *shapes)
{
    const mma_layout *made = step_layout(step);
    if (!made || made->shape.split == 1 || kernel->takes_batches)
        return 0;
    const cuda_kernel *own = cuda_state(kernel);
    extent tiles = count_tiles(step, shapes);
    return min64(saturating_multiply(tiles.rows, min64(made->shape.split, tiles.columns)),
                 (int64_t)own->multiprocessors *
                     mma_resident_blocks(made, step->shared_bytes, &own->target));
}

static int64_t counter_bytes(int64_t stripes)
{
    return round_up(stripes * (int64_t)sizeof(uint64_t), WORKSPACE_ALIGNMENT);
}

static int64_t stripe_bytes(const fpjit_kernel *kernel, const extent *shapes)
{
    const cuda_program *program = &cuda_state(kernel)->program;
    int64_t most = 0;
    for (const cuda_step *step = program->steps; step < program->steps + program->step_count;
         step++) {
        const mma_layout *made = step_layout(step);
        int64_t stripes = count_stripes(kernel, step, shapes);
        if (stripes)
            most = max64(most, counter_bytes(stripes) + 2 * stripes * made->shape.tile.rows *
                                                            made->pitch *
                                                            made->numerics.total_bits / 8);
    }
    return most;
}

/* With `starts` NULL, it only measures. */
static int64_t place_stored_values(const fpjit_kernel *kernel, const extent *shapes,
                                   int64_t members, int64_t *starts)
{
    const pass_list *p = &kernel->passes;
    int64_t used = 0;
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        view unused[PARTS];
        int64_t start = used,
                bytes = storage_place(&p->storages[i], shapes, WIDEST_ACCESS, 0, 0, unused);
        used = saturating_add(used, saturating_multiply(bytes, members));
        if (starts) {
            starts[i] = start;
            starts[i + 1] = used;
        }
    }
    return used;
}

workspace_needs launch_measure(const fpjit_kernel *kernel, const extent *shapes, int64_t members)
{
    int64_t used = saturating_add(place_stored_values(kernel, shapes, members, NULL),
                                  stripe_bytes(kernel, shapes));
    /* The last line lets the start be aligned. */
    return (workspace_needs){used ? saturating_add(used, WORKSPACE_ALIGNMENT) : 0};
}

static bool is_port(const launcher *l, int plane)
{
    return storage_of_plane(plane) < l->passes->input_count + l->passes->output_count;
}

static bool is_empty(const launcher *l, int plane)
{
    const storage *s = &l->passes->storages[storage_of_plane(plane)];
    return extent_is_empty(
        spec_part_shape(&s->type, part_of_plane(plane), frame_shape(&s->frame, l->run->shapes)));
}

/* Turned the way that its codes lie in memory. A GEMM with K = 0 still reads scales, to multiply a
 * total of 0. */
static view plane_view(const launcher *l, int plane)
{
    int index = storage_of_plane(plane);
    const storage *s = &l->passes->storages[index];
    if (is_empty(l, plane))
        return (view){.address = cuda_state(l->run->kernel)->module->zeros};
    if (is_port(l, plane))
        return view_flipped(l->run->ports[index].planes[part_of_plane(plane)].view,
                            s->layout.flipped);
    view planes[PARTS];
    storage_place(s, l->run->shapes, WIDEST_ACCESS, l->workspace, l->starts[index], planes);
    return view_flipped(planes[part_of_plane(plane)], s->layout.flipped);
}

static launch_move plane_move(const launcher *l, int plane)
{
    int index = storage_of_plane(plane);
    launch_move made = {.every = 1, .last_index = INT32_MAX};
    if (is_empty(l, plane))
        return made;
    if (!is_port(l, plane)) {
        made.bytes = (l->starts[index + 1] - l->starts[index]) / l->run->batch.count;
        return made;
    }
    const bound_tensor *port = &l->run->ports[index];
    plane_step step = port->planes[part_of_plane(plane)].step;
    return (launch_move){(uintptr_t)port->indexes, step.bytes, (uint32_t)step.every,
                         (uint32_t)step.lines, (uint32_t)port->last_index};
}

/* The length of a plane's rows, if the step's have this length. 0 if it has but one entry. */
static int64_t plane_columns(const cuda_step *step, int index, int64_t columns)
{
    int64_t block = step->planes[index].block_columns;
    return block == FPJIT_WHOLE ? 0 : divide_up(columns, block);
}

static bool can_join_rows(const cuda_step *step, extent shape, const launch_plane *planes)
{
    if (!step->joined_columns || (shape.rows > 1 && shape.columns % step->join_unit != 0))
        return false;
    for (int i = 0; i < step->plane_count && shape.rows > 1; i++) {
        int64_t columns = plane_columns(step, i, shape.columns);
        if (columns && planes[i].strides.rows != columns * planes[i].strides.columns)
            return false;
    }
    return true;
}

static fpjit_status refuse_grid(fpjit_error *error)
{
    return FAIL(error, FPJIT_ERROR_SHAPE,
                "these shapes need more thread blocks than a GPU can launch");
}

static fpjit_status describe_tiles(const launcher *l, const cuda_step *step, launch *made,
                                   fpjit_error *error)
{
    const fpjit_kernel *kernel = l->run->kernel;
    extent tiles = count_tiles(step, l->run->shapes);
    mma_skeleton kind = step_layout(step)->shape.kind;
    int64_t all = saturating_multiply(tiles.rows, tiles.columns),
            stripes = count_stripes(kernel, step, l->run->shapes);
    if (max64(tiles.columns, kind == MMA_NARROW ? all : tiles.rows) > INT32_MAX)
        return refuse_grid(error);
    int64_t length = stripes ? divide_up(all, stripes) : tiles.columns;
    made->stripes = (launch_stripes){l->stripes, l->stripes + (uint64_t)counter_bytes(stripes),
                                     cuda_state(kernel)->module->mark, (uint32_t)length};
    made->grid[0] =
        (unsigned)(kind == MMA_WARPGROUPS ? min64(tiles.rows, cuda_state(kernel)->multiprocessors)
                                          : divide_up(all, length));
    made->grid[1] = made->grid[2] = 1;
    return FPJIT_OK;
}

static fpjit_status describe_launch(const launcher *l, const cuda_step *step, launch *made,
                                    fpjit_error *error)
{
    const extent *shapes = l->run->shapes;
    extent shape = frame_shape(&step->frame, shapes);
    for (int i = 0; i < step->plane_count; i++) {
        view in_bits = plane_view(l, step->planes[i].plane);
        made->planes[i] = (launch_plane){in_bits.address, in_bits.strides};
    }

    made->sizes =
        (launch_sizes){shape, depth_of(step, shapes), 0, frame_shape(&step->terms, shapes)};
    int64_t count = shape.rows * shape.columns, joined = step->joined_columns;
    bool joins = count > 0 && can_join_rows(step, shape, made->planes);
    if (joins)
        made->sizes = (launch_sizes){{count / joined, joined}, 0, count % joined};
    for (int i = 0; i < step->plane_count; i++) {
        extent strides = made->planes[i].strides;
        if (joins)
            strides.rows = saturating_multiply(plane_columns(step, i, joined), strides.columns);
        made->planes[i].strides = (extent){strides.rows / 8, strides.columns / 8};
    }

    if (step_layout(step))
        return describe_tiles(l, step, made, error);
    extent regions = extent_grid(made->sizes.shape, step->schedule.region);
    regions.rows += made->sizes.tail_columns > 0;
    int64_t layers = max64(1, divide_up(regions.rows, LONGEST_GRID_SIDE));
    if (regions.columns > INT32_MAX || layers > LONGEST_GRID_SIDE)
        return refuse_grid(error);
    made->grid[0] = count ? (unsigned)regions.columns : 0;
    made->grid[1] = (unsigned)divide_up(regions.rows, layers);
    made->grid[2] = (unsigned)layers;
    return FPJIT_OK;
}

/* Encoding a map is arithmetic on the host. The kernel copies what no map can describe. */
static fpjit_status map_operands(const launcher *l, const cuda_step *step, const launch *made,
                                 tensor_maps *maps, fpjit_error *error)
{
    const cuda_driver *driver = l->driver;
    const mma_gemm *gemm = step->gemm ? step->gemm->mma : NULL;
    if (!gemm || gemm->layout.shape.kind != MMA_WARPGROUPS)
        return FPJIT_OK;
    *maps = (tensor_maps){0};
    int64_t bytes = gemm->layout.numerics.bits / 8, depth = made->sizes.depth;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        const mma_supply *supply = &gemm->layout.supplies[side];
        launch_plane p = made->planes[gemm->slots[side]];
        int64_t lines = extent_flipped(made->sizes.shape, side == GEMM_B).rows;
        int64_t stride = lines == 1 ? round_up(depth * bytes, WIDEST_ACCESS) : p.strides.rows;
        bool moves =
            l->run->batch.inputs && plane_move(l, step->planes[gemm->slots[side]].plane).bytes;
        maps->is_mapped[side] = supply->route == ROUTE_DIRECT && depth > 0 && !moves &&
                                max64(depth, lines) <= INT32_MAX && p.strides.columns == bytes &&
                                stride >= depth * bytes && stride < LONGEST_MAPPED_STRIDE &&
                                (p.address | (uint64_t)stride) % WIDEST_ACCESS == 0;
        if (maps->is_mapped[side])
            TRY(DRIVER_CALL(
                driver, error, cuTensorMapEncodeTiled, &maps->maps[side],
                bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
                (void *)p.address, (uint64_t[]){(uint64_t)depth, (uint64_t)lines},
                (uint64_t[]){(uint64_t)stride},
                (uint32_t[]){(uint32_t)gemm->layout.depth, (uint32_t)supply->lines},
                (uint32_t[]){1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    }
    return FPJIT_OK;
}

static fpjit_status launch_grid(const launcher *l, int index, const launch *made, unsigned members,
                                void **arguments, fpjit_error *error)
{
    const cuda_kernel *own = cuda_state(l->run->kernel);
    const cuda_step *step = &own->program.steps[index];
    return DRIVER_CALL(l->driver, error, cuLaunchKernel, own->module->steps[index], made->grid[0],
                       made->grid[1], made->grid[2] * members, (unsigned)step_threads(step), 1, 1,
                       (unsigned)step->shared_bytes, l->stream, arguments, NULL);
}

/* It is not inlined, so that only batches need its stack. */
__attribute__((noinline)) static fpjit_status
launch_members_of(const launcher *l, int index, launch *made, void *last, fpjit_error *error)
{
    const cuda_step *step = &cuda_state(l->run->kernel)->program.steps[index];
    launch_batch batch;
    for (int i = 0; i < step->plane_count; i++)
        batch.moves[i] =
            l->run->batch.inputs ? plane_move(l, step->planes[i].plane) : (launch_move){.every = 1};
    int64_t count = l->run->batch.count, most = LONGEST_GRID_SIDE / made->grid[2];
    for (int64_t first = 0; first < count; first += most) {
        batch.members = (launch_members){(uint32_t)first, made->grid[2], l->run->draws};
        TRY(launch_grid(l, index, made, (unsigned)min64(most, count - first),
                        (void *[]){&made->sizes, &batch, last}, error));
    }
    return FPJIT_OK;
}

static fpjit_status launch_step(const launcher *l, int index, launch *made, fpjit_error *error)
{
    const fpjit_kernel *kernel = l->run->kernel;
    const cuda_step *step = &cuda_state(kernel)->program.steps[index];
    TRY(describe_launch(l, step, made, error));
    if (made->grid[0] == 0)
        return FPJIT_OK;
    memcpy((char *)made + offsetof(launch, planes) +
               (size_t)step->plane_count * sizeof(launch_plane),
           l->run->words, sizeof l->run->words);
    tensor_maps maps;
    TRY(map_operands(l, step, made, &maps, error));
    void *last = step_layout(step) && step_layout(step)->shape.kind == MMA_NARROW
                     ? (void *)&made->stripes
                     : &maps;
    return kernel->takes_batches
               ? launch_members_of(l, index, made, last, error)
               : launch_grid(l, index, made, 1, (void *[]){&made->sizes, last}, error);
}

static fpjit_status clear_workspace(const launcher *l, fpjit_error *error)
{
    const pass_list *p = l->passes;
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        size_t bytes = (size_t)(l->starts[i + 1] - l->starts[i]);
        if (p->storages[i].holds_keys && bytes)
            TRY(DRIVER_CALL(l->driver, error, cuMemsetD8Async,
                            l->workspace + (uintptr_t)l->starts[i], 0, bytes, l->stream));
    }
    return FPJIT_OK;
}

static fpjit_status check_addresses(const launcher *l, const gpu *device, fpjit_error *error)
{
    for (int i = 0; i < l->passes->input_count + l->passes->output_count; i++) {
        if (l->run->batch.inputs && l->run->ports[i].indexes)
            TRY(run_blame_port(
                l->run->kernel, i,
                gpu_check_reach(device, (uintptr_t)l->run->ports[i].indexes, "indexes", error),
                error));
        for (int which = 0; which < l->run->ports[i].count; which++) {
            const bound_plane *plane = &l->run->ports[i].planes[which];
            if (!plane_is_empty(plane))
                TRY(run_blame_port(
                    l->run->kernel, i,
                    gpu_check_reach(device, plane->start,
                                    spec_part_name(&l->passes->storages[i].type, (part)which),
                                    error),
                    error));
        }
    }
    return l->run->needs.bytes ? gpu_check_reach(device, l->workspace, "workspace", error)
                               : FPJIT_OK;
}

static fpjit_status launch_all(const launcher *l, fpjit_error *error)
{
    const fpjit_kernel *kernel = l->run->kernel;
    const gpu *device = cuda_state(kernel)->module->device;
    bool is_captured = false;
    TRY(gpu_stream_is_captured(device, l->stream, &is_captured, error));
    if (is_captured)
        cuda_state(kernel)->module->was_captured = true;
    else
        TRY(check_addresses(l, device, error));

    /* A run that is refused writes nothing, so later steps are checked before the first starts. */
    launch made;
    for (int i = 1; i < cuda_state(kernel)->program.step_count; i++)
        TRY(describe_launch(l, &cuda_state(kernel)->program.steps[i], &made, error));
    TRY(clear_workspace(l, error));
    for (int i = 0; i < cuda_state(kernel)->program.step_count; i++)
        TRY(launch_step(l, i, &made, error));
    return FPJIT_OK;
}

fpjit_status launch_run(const bound_run *run, fpjit_error *error)
{
    const gpu *device = cuda_state(run->kernel)->module->device;
    if (run->batch.count == 0)
        return FPJIT_OK;
    launcher l;
    l.run = run;
    l.passes = &run->kernel->passes;
    l.driver = device->driver;
    l.stream = run->arguments.stream;
    l.workspace = (uintptr_t)round_up((int64_t)run->arguments.workspace, WORKSPACE_ALIGNMENT);
    l.stripes = l.workspace + (uintptr_t)place_stored_values(run->kernel, run->shapes,
                                                             run->batch.count, l.starts);
    RETURN_ON_GPU(device, launch_all(&l, error), error);
}

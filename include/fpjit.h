/* fpjit: cast, scale and GEMM kernels for any float format, compiled at run time.
 *
 * Conventions:
 * - A call that can fail returns a status and fills the caller's fpjit_error, which may be NULL.
 * - A struct that starts with `size` takes sizeof the struct there. Zero is every field's default,
 *   and a NULL options pointer means all defaults.
 * - Specs, contexts and kernels may be shared between threads. A graph may be read by many threads
 *   once it is built.
 * - A callback may come on any thread, and on several at once. It must not throw or jump out.
 * - The library never prints, exits or installs a signal handler. */
#ifndef FPJIT_H
#define FPJIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FPJIT_API __attribute__((visibility("default")))

#define FPJIT_VERSION "0.1.0"

/* The version of the library that is loaded. */
FPJIT_API const char *fpjit_version(void);

/* ---- Errors ---- */

typedef enum fpjit_status {
    FPJIT_OK = 0,
    FPJIT_ERROR_ARGUMENT = 1,    /* A null pointer, a wrong count, an unknown option. */
    FPJIT_ERROR_SPEC = 2,        /* A spec that does not parse or has no meaning. */
    FPJIT_ERROR_GRAPH = 3,       /* IR text or a built graph that does not check. */
    FPJIT_ERROR_SHAPE = 4,       /* Shapes that disagree. */
    FPJIT_ERROR_BUFFER = 5,      /* A buffer that is too small, or overlaps another. */
    FPJIT_ERROR_MEMORY = 6,      /* An allocation failed. */
    FPJIT_ERROR_COMPILER = 7,    /* The code generator is missing or failed. */
    FPJIT_ERROR_UNSUPPORTED = 8, /* Meaningful, but not on this machine or in this version. */
    FPJIT_ERROR_SYSTEM = 9,      /* The operating system refused. */
    FPJIT_ERROR_DEVICE = 10,     /* The GPU's driver is missing or failed. */
    FPJIT_ERROR_FILE = 11,       /* A file of tensors that is damaged, or of another kind. */
    FPJIT_ERROR_NOT_FOUND = 12   /* A file lacks the tensor, or a bundle the kernel. */
} fpjit_status;

typedef struct fpjit_error {
    fpjit_status status;
    int line, column; /* In IR text, counted from 1. Otherwise 0. */
    char message[500];
} fpjit_error;

/* Frees the text or bytes that a call returned. Like every call that frees, it accepts NULL. */
FPJIT_API void fpjit_free(void *memory);

/* ---- Specs: a format, how values round into it, and how they are scaled ---- */

typedef struct fpjit_spec fpjit_spec;

typedef enum fpjit_nan_policy {
    FPJIT_NAN_DEFAULT = 0,
    FPJIT_NAN_IEEE = 1,
    FPJIT_NAN_FN = 2,
    FPJIT_NAN_FNUZ = 3,
    FPJIT_NAN_P3109 = 4,
    FPJIT_NAN_NONE = 5
} fpjit_nan_policy;

typedef struct fpjit_float_format {
    size_t size;
    int exponent_bits, mantissa_bits;
    bool is_unsigned;
    bool has_bias; /* Otherwise the NaN policy's usual bias applies. */
    int bias;
    fpjit_nan_policy nan;
    const char *keys; /* Further keys as in a spec string, such as "round=zero,block=32". */
} fpjit_float_format;

/* A block extent that covers all rows, or all columns. */
#define FPJIT_WHOLE INT64_MAX

typedef struct fpjit_spec_info {
    size_t size;
    int bits;                         /* Of one code. */
    int exponent_bits, mantissa_bits; /* Both 0 for an integer or a table. */
    int bias;
    fpjit_nan_policy nan;
    bool is_integer, is_signed, is_stochastic;
    bool has_nan, has_infinity, has_zero, has_negative_zero;
    uint64_t nan_code, infinity_code, largest_code;
    double largest, lowest, least_positive;
    double least_normal;               /* 0 if the format has no normal value. */
    int64_t block_rows, block_columns; /* Both 0 if the spec is unscaled. */
    int scale_bytes;                   /* Of one stored scale. */
    const char *element;               /* The spec of one code, with no scaling. */
    const char *scale;                 /* The spec of one scale, or NULL. */
    int table_size;                    /* 0 unless the format is a table. */
    const float *table;                /* Its values, by code. They live as long as the spec. */
    bool has_zeros, has_tensor_scale;
    const char *zero; /* The spec of one zero point, if it is a scaled integer. Else NULL. */
    int zero_bytes;   /* Of one stored zero point, likewise. */
    int rotate_rows, rotate_columns; /* Of the runs that are rotated: 1 x 1 if none are. */
    double bits_per_value;           /* With all planes, if rows and columns are long. */
    /* The rest is for a written format, and otherwise NULL or 0. The fields above then describe the
     * element that was found in its decoder, or f32, and it counts as unscaled. */
    const char *definition; /* As a spec that needs nothing else to be read. */
    const char *form;       /* What was found, and so which kernels multiply it, as a sentence. */
    int is_transposed, is_read_only;
    /* Its decoder's index() repeats after so many elements, and its encoder needs so many at a
     * time. Each may be FPJIT_WHOLE. */
    int64_t period_rows, period_columns, encoded_rows, encoded_columns;
} fpjit_spec_info;

#define FPJIT_MOST_PLANES 8

typedef struct fpjit_plane_info {
    size_t size;
    const char *name; /* NULL if the spec has no plane of that index. */
    const char *spec; /* Of one entry. */
    int64_t block_rows, block_columns;
    /* Of the plane, for each block. They are 1 x 1 unless each block has a table. */
    int table_rows, table_columns;
    int64_t bits; /* That an entry takes in a dense plane. */
} fpjit_plane_info;

/* The text is a spec string, the name of a format that ships, or a format's definition. */
FPJIT_API fpjit_status fpjit_spec_parse(const char *text, fpjit_spec **spec, fpjit_error *error);
/* Takes only a definition, such as a file's contents. Errors have a line and a column. */
FPJIT_API fpjit_status fpjit_spec_define(const char *text, size_t length, fpjit_spec **spec,
                                         fpjit_error *error);
/* The spec of the transpose of a tensor of this spec. */
FPJIT_API fpjit_status fpjit_spec_transpose(const fpjit_spec *spec, fpjit_spec **transposed,
                                            fpjit_error *error);
FPJIT_API fpjit_status fpjit_spec_from_format(const fpjit_float_format *format, fpjit_spec **spec,
                                              fpjit_error *error);
/* The same spec, which must then be freed once more. */
FPJIT_API fpjit_spec *fpjit_spec_retain(const fpjit_spec *spec);
FPJIT_API void fpjit_spec_free(fpjit_spec *spec);

/* The canonical spelling. Like the strings in fpjit_spec_info, it lives as long as the spec. */
FPJIT_API const char *fpjit_spec_text(const fpjit_spec *spec);
/* The same, but with a written format's name in place of its definition. It is for people. */
FPJIT_API const char *fpjit_spec_name(const fpjit_spec *spec);
FPJIT_API fpjit_status fpjit_spec_describe(const fpjit_spec *spec, fpjit_spec_info *info,
                                           fpjit_error *error);
/* A written format has the planes of its definition. Any other spec has those of codes, scales,
 * zeros and tensor_scale that a tensor of it may have, at the indexes 0 to 3. */
FPJIT_API fpjit_status fpjit_spec_plane(const fpjit_spec *spec, size_t index,
                                        fpjit_plane_info *info, fpjit_error *error);
/* The name of each written format that ships, then NULL. `source` may be NULL, or gets its file. */
FPJIT_API const char *fpjit_format_name(size_t index, const char **source);

/* ---- Devices and their memory ---- */

typedef enum fpjit_device_kind { FPJIT_CPU = 0, FPJIT_CUDA = 1 } fpjit_device_kind;

/* All zeros is the CPU. */
typedef struct fpjit_device {
    fpjit_device_kind kind;
    int index; /* Of a GPU, as the driver counts them. */
} fpjit_device;

/* A CUstream or cudaStream_t of the GPU's primary context. NULL is the legacy default stream. The
 * CPU ignores it. */
typedef void *fpjit_stream;

typedef struct fpjit_cuda_info {
    size_t size;
    int gpus;
    int driver_version; /* The newest CUDA that the driver runs: 13000 for 13.0. */
} fpjit_cuda_info;

typedef struct fpjit_gpu_info {
    size_t size;
    const char *name, *target; /* Such as "NVIDIA H100" and "sm_90a". They are never freed. */
    uint64_t memory_bytes;
    int multiprocessors;
} fpjit_gpu_info;

/* "cpu", "cuda" or "cuda:N". */
FPJIT_API fpjit_status fpjit_device_parse(const char *name, fpjit_device *device,
                                          fpjit_error *error);
/* These three open the driver or NVRTC, or say why they cannot and what to install. */
FPJIT_API fpjit_status fpjit_cuda_describe(fpjit_cuda_info *info, fpjit_error *error);
FPJIT_API fpjit_status fpjit_gpu_describe(int index, fpjit_gpu_info *info, fpjit_error *error);
FPJIT_API fpjit_status fpjit_cuda_compiler(const char **version, const char **path,
                                           fpjit_error *error);

/* With 0 bytes, the memory is NULL. Any other allocator's memory serves a kernel as well. */
FPJIT_API fpjit_status fpjit_memory_allocate(fpjit_device device, size_t bytes, void **memory,
                                             fpjit_error *error);
FPJIT_API void fpjit_memory_free(fpjit_device device, void *memory);
/* Copies after the stream's earlier work, and returns when that is done. Between two GPUs, the
 * stream is the source's. */
FPJIT_API fpjit_status fpjit_memory_copy(fpjit_device to_device, void *to, fpjit_device from_device,
                                         const void *from, size_t bytes, fpjit_stream stream,
                                         fpjit_error *error);
/* Puts a copy of the host's bytes on the stream by value, and does not wait. After a first call for
 * that GPU, it can be captured into a CUDA graph. It takes a launch for each 4 KB. */
FPJIT_API fpjit_status fpjit_memory_write(fpjit_device device, void *to, const void *from,
                                          size_t bytes, fpjit_stream stream, fpjit_error *error);
/* Waits for the stream. A fault in a kernel that ran there is reported here. */
FPJIT_API fpjit_status fpjit_synchronize(fpjit_device device, fpjit_stream stream,
                                         fpjit_error *error);

/* ---- Tensors: views of the caller's memory ---- */

typedef enum fpjit_layout {
    /* Rows follow each other. A row of codes is a bit stream, lowest bit first, padded with zeros
     * to a whole byte. A scale takes the fewest of 1, 2 or 4 bytes. */
    FPJIT_LAYOUT_DENSE = 0,
    /* The same rows, row_stride bytes apart. */
    FPJIT_LAYOUT_ROWS = 1,
    /* Each entry in the fewest of 1, 2, 4 or 8 bytes, with both strides given. */
    FPJIT_LAYOUT_STRIDED = 2,
    /* Codes in an order of the library's own. Only fpjit_prepacked_tensor gives such a plane. */
    FPJIT_LAYOUT_PREPACKED = 3
} fpjit_layout;

/* A matrix of codes or of scales. No alignment is needed. */
typedef struct fpjit_plane {
    void *data;
    size_t bytes;  /* How much of `data` may be touched. */
    size_t offset; /* Of entry (0, 0) from `data`, which makes room for negative strides. */
    fpjit_layout layout;
    int64_t row_stride, column_stride; /* In bytes. */
} fpjit_plane;

typedef struct fpjit_tensor {
    size_t size;
    const fpjit_spec *spec; /* Like the planes, it must last as long as the view is used. */
    int64_t rows, columns;
    fpjit_plane codes;
    fpjit_plane scales; /* One entry a block, if the spec is scaled. */
    /* These two count if the spec has them, or if their data is set. That needs a scaled spec. */
    fpjit_plane zeros;        /* One entry a block, for integers. */
    fpjit_plane tensor_scale; /* One f32. */
    bool transposed;          /* The tensor is the transpose of what the other fields describe. */
    fpjit_device device;
    struct fpjit_allocation *allocation; /* The library's own, for fpjit_tensor_free. */
    fpjit_plane more_planes[4];          /* A written format's, after its first four. */
    int64_t is_read_only;                /* No call takes it as an output. */
} fpjit_tensor;

/* By the index of fpjit_spec_plane. NULL from FPJIT_MOST_PLANES on. */
FPJIT_API fpjit_plane *fpjit_tensor_plane(const fpjit_tensor *tensor, size_t index);

/* Describes a dense tensor: sets every field, with the planes' sizes, and leaves `data` NULL. */
FPJIT_API fpjit_status fpjit_tensor_describe(fpjit_tensor *tensor, size_t tensor_size,
                                             const fpjit_spec *spec, int64_t rows, int64_t columns,
                                             fpjit_error *error);
/* The same, with memory for each plane. The tensor keeps its spec alive. After a failure it is
 * empty, and safe to free. */
FPJIT_API fpjit_status fpjit_tensor_allocate(fpjit_tensor *tensor, size_t tensor_size,
                                             const fpjit_spec *spec, int64_t rows, int64_t columns,
                                             fpjit_error *error);
/* The same, on any device. */
FPJIT_API fpjit_status fpjit_tensor_allocate_on(fpjit_device device, fpjit_tensor *tensor,
                                                size_t tensor_size, const fpjit_spec *spec,
                                                int64_t rows, int64_t columns, fpjit_error *error);
/* Likewise, with the original's layout, and its bytes as fpjit_memory_copy copies them. */
FPJIT_API fpjit_status fpjit_tensor_clone(fpjit_device device, fpjit_tensor *copy, size_t copy_size,
                                          const fpjit_tensor *original, fpjit_stream stream,
                                          fpjit_error *error);
/* Frees just what those three allocated, however the view has changed since, and leaves any other
 * tensor alone. Of several copies of the struct, free one. */
FPJIT_API void fpjit_tensor_free(fpjit_tensor *tensor);

/* A view of so many rows and columns from a place, in the same memory. It may be the tensor itself.
 * It must start where a byte and a block do, or else lie inside one block. If it shares a scale or
 * a byte with the rest of the tensor, it is read-only. Prepacked weights are cut only across K, at
 * multiples of FPJIT_PREPACKED_LINES. */
FPJIT_API fpjit_status fpjit_tensor_slice(const fpjit_tensor *tensor, int64_t first_row,
                                          int64_t rows, int64_t first_column, int64_t columns,
                                          fpjit_tensor *view, size_t view_size, fpjit_error *error);

#define FPJIT_PREPACKED_LINES 64

/* ---- Contexts: threads and caches ---- */

typedef struct fpjit_context fpjit_context;

typedef void fpjit_task(void *argument, int index);
/* Calls task(argument, i) once for each i in [0, count), on any threads, and returns after all. */
typedef void fpjit_parallel_for(void *user, int count, fpjit_task *task, void *argument);
typedef void fpjit_log(void *user, const char *message);

/* A parallel loop that hands out ranges, as libtorch's torch_parallel_for does. It must cover all
 * of [begin, end), since a run has no way to report its status. */
typedef void fpjit_range_task(int64_t begin, int64_t end, void *argument);
typedef int32_t fpjit_range_loop(int64_t begin, int64_t end, int64_t grain, fpjit_range_task *task,
                                 void *argument);
/* An fpjit_parallel_for on such a loop. `user` points to a pointer to the loop. */
FPJIT_API void fpjit_parallel_for_ranges(void *user, int count, fpjit_task *task, void *argument);

typedef struct fpjit_context_options {
    size_t size;
    int threads;     /* Default: $FPJIT_THREADS, else the cores that this process may use. */
    const char *cpu; /* An instruction set. Default: $FPJIT_CPU, else the best that runs here. */
    const char *cache_directory; /* Default: $FPJIT_CACHE_DIR, else $XDG_CACHE_HOME/fpjit. */
    uint64_t cache_bytes;        /* The disk cache's cap. Default: 256 MiB. */
    bool no_disk_cache;
    fpjit_parallel_for *parallel_for; /* The host's threads, in place of our pool. */
    fpjit_log *log; /* Hears of each compile and cache hit. Default: stderr, if $FPJIT_LOG is 1. */
    void *user;     /* Passed to both callbacks. */
    /* With a GPU here, the one-line calls and fpjit_call compute on it even if tensors are in the
     * host's memory. They copy those there and back, and wait. */
    fpjit_device device;
    /* What fpjit_export made: in memory that outlasts the context, or in a file. All kernels then
     * come from it, and the default instruction set is the best that it has for this machine. */
    const void *bundle;
    size_t bundle_bytes;
    const char *bundle_path;
    /* Such as "x86-64-v3,aarch64,sm_90a". Each kernel that the context prepares is then also
     * compiled for those that are of its kind of device, and kept for fpjit_export. */
    const char *export_targets;
} fpjit_context_options;

typedef struct fpjit_context_info {
    size_t size;
    int threads;
    const char *cpu;
    const char *cache_directory; /* NULL if there is no disk cache. */
    uint64_t compiles, disk_hits, memory_hits;
    double compile_seconds; /* Spent in all that was not a memory hit. */
    fpjit_device device;
    uint64_t bundle_hits;
} fpjit_context_info;

typedef struct fpjit_cache_info {
    size_t size;
    uint64_t entries, bytes, cap_bytes;
} fpjit_cache_info;

FPJIT_API fpjit_status fpjit_context_create(const fpjit_context_options *options,
                                            fpjit_context **context, fpjit_error *error);
/* Kernels that the caller still holds stay valid. They keep the context's threads, or go on calling
 * its parallel_for. */
FPJIT_API void fpjit_context_free(fpjit_context *context);
FPJIT_API fpjit_status fpjit_context_describe(fpjit_context *context, fpjit_context_info *info,
                                              fpjit_error *error);

/* `thread` is below the context's number of threads, and no two tasks have the same at one time. */
typedef void fpjit_host_task(void *argument, int64_t index, int thread);
/* Calls the task for each index in [0, count) on the context's threads, and returns after all. A
 * task may call the library, whose work then stays on that task's thread. */
FPJIT_API fpjit_status fpjit_run_tasks(fpjit_context *context, int64_t count, fpjit_host_task *task,
                                       void *argument, fpjit_error *error);

/* Both fail, with the reason, if the disk cache is off or its directory is not safe to use. */
FPJIT_API fpjit_status fpjit_cache_describe(fpjit_context *context, fpjit_cache_info *info,
                                            fpjit_error *error);
FPJIT_API fpjit_status fpjit_cache_clear(fpjit_context *context, fpjit_error *error);

/* Opens the CPU code generator and gives its name and version, or says why it cannot. */
FPJIT_API fpjit_status fpjit_cpu_compiler(const char **version, fpjit_error *error);
/* The name of each instruction set that code can be generated for, then NULL. */
FPJIT_API const char *fpjit_cpu_name(size_t index, bool *runs_here);

/* ---- Graphs: what to compute ----
 *
 * A builder call that fails returns 0 and the graph keeps that first error, so build the whole
 * graph and check once, with fpjit_graph_check or fpjit_prepare. The graph copies the specs and
 * names that it is given. A name has up to 59 letters, digits and underscores, and a NULL name is
 * replaced by a number. */

typedef struct fpjit_graph fpjit_graph;
typedef uint32_t fpjit_value; /* 0 is no value. */

typedef enum fpjit_unary_op {
    FPJIT_NEG = 0,
    FPJIT_ABS = 1,
    FPJIT_FLOOR = 2,
    FPJIT_SQRT = 3,
    FPJIT_EXP = 4,
    FPJIT_LOG2 = 5,
    FPJIT_TANH = 6,
    FPJIT_ERF = 7,
    FPJIT_EXPONENT = 8
} fpjit_unary_op;

typedef enum fpjit_binary_op {
    FPJIT_ADD = 0,
    FPJIT_SUB = 1,
    FPJIT_MUL = 2,
    FPJIT_DIV = 3,
    FPJIT_MIN = 4,
    FPJIT_MAX = 5,
    FPJIT_COPYSIGN = 6,
    FPJIT_LDEXP = 7,
    FPJIT_LESS = 8, /* Comparisons give 0 or 1. */
    FPJIT_LESS_EQUAL = 9,
    FPJIT_EQUAL = 10,
    FPJIT_NOT_EQUAL = 11,
    FPJIT_AND = 12, /* The rest take values that are known to be whole numbers. */
    FPJIT_OR = 13,
    FPJIT_XOR = 14,
    FPJIT_SHIFT_LEFT = 15,
    FPJIT_SHIFT_RIGHT = 16
} fpjit_binary_op;

typedef enum fpjit_reduce_op {
    FPJIT_REDUCE_AMAX = 0,
    FPJIT_REDUCE_MIN = 1,
    FPJIT_REDUCE_MAX = 2,
    FPJIT_REDUCE_SUM = 3,
    FPJIT_REDUCE_EXTREME = 4 /* The first value of the largest magnitude. */
} fpjit_reduce_op;

typedef struct fpjit_gemm_options {
    size_t size;
    const fpjit_spec *to; /* Unscaled. Default: f32. */
    /* A constant or a parameter of the graph, not a number. With no value, each is 1. */
    fpjit_value alpha_value, beta_value;
    fpjit_value c;    /* M x N, added after multiplication by beta. */
    fpjit_value bias; /* 1 x N, added to every row. */
    /* How products add up: "fast", a format such as "bf16:round=zero", "fused:group=G,bits=F" or a
     * preset such as "h100-fp8". The last three are bit-defined. Default: as well as in f32. */
    const char *accumulator;
    int promote; /* A bit-defined accumulator joins an f32 total after so many products. */
} fpjit_gemm_options;

typedef struct fpjit_cast_parts {
    size_t size;
    fpjit_value scales, zeros, tensor_scale;
    /* An fpjit_value, with the meaning that it has in fpjit_cast_options. It is wide so that it
     * lies past what older callers have as padding. */
    uint64_t importance;
} fpjit_cast_parts;

/* NULL if memory runs out. The builder calls accept that, and the check reports it. */
FPJIT_API fpjit_graph *fpjit_graph_create(void);
FPJIT_API void fpjit_graph_free(fpjit_graph *graph);

FPJIT_API fpjit_value fpjit_graph_input(fpjit_graph *graph, const char *name,
                                        const fpjit_spec *spec);
/* A number that is given at run time. Like a constant, it is rounded to f32 unless the op that uses
 * it is in f64. */
FPJIT_API fpjit_value fpjit_graph_parameter(fpjit_graph *graph, const char *name);
FPJIT_API fpjit_value fpjit_graph_constant(fpjit_graph *graph, float number);
FPJIT_API fpjit_value fpjit_graph_constant_f64(fpjit_graph *graph, double number);
FPJIT_API fpjit_value fpjit_graph_transpose(fpjit_graph *graph, fpjit_value x);
/* The grid of scales that `spec` chooses for x. */
FPJIT_API fpjit_value fpjit_graph_scale(fpjit_graph *graph, fpjit_value x, const fpjit_spec *spec);
/* For a scaled spec, `scales` is a grid in its scale format, or 0 to choose the scales from x. */
FPJIT_API fpjit_value fpjit_graph_cast(fpjit_graph *graph, fpjit_value x, const fpjit_spec *spec,
                                       fpjit_value scales);
/* The 1 x 1 tensor scale that `spec` chooses for x. */
FPJIT_API fpjit_value fpjit_graph_tensor_scale(fpjit_graph *graph, fpjit_value x,
                                               const fpjit_spec *spec);
/* These are the general forms of scale and cast. Whatever `parts` leaves at 0 is chosen from x. */
FPJIT_API fpjit_value fpjit_graph_scale_with(fpjit_graph *graph, fpjit_value x,
                                             const fpjit_spec *spec, const fpjit_cast_parts *parts);
FPJIT_API fpjit_value fpjit_graph_zeros(fpjit_graph *graph, fpjit_value x, const fpjit_spec *spec,
                                        const fpjit_cast_parts *parts);
FPJIT_API fpjit_value fpjit_graph_cast_with(fpjit_graph *graph, fpjit_value x,
                                            const fpjit_spec *spec, const fpjit_cast_parts *parts);
FPJIT_API fpjit_value fpjit_graph_unary(fpjit_graph *graph, fpjit_unary_op op, fpjit_value x);
FPJIT_API fpjit_value fpjit_graph_binary(fpjit_graph *graph, fpjit_binary_op op, fpjit_value x,
                                         fpjit_value y);
/* One result a block. Either extent may be FPJIT_WHOLE. */
FPJIT_API fpjit_value fpjit_graph_reduce(fpjit_graph *graph, fpjit_reduce_op op, fpjit_value x,
                                         int64_t block_rows, int64_t block_columns);
/* x where the condition is not 0, and elsewhere y. */
FPJIT_API fpjit_value fpjit_graph_select(fpjit_graph *graph, fpjit_value condition, fpjit_value x,
                                         fpjit_value y);
/* The value that x's code has in another unscaled spec of the same width. */
FPJIT_API fpjit_value fpjit_graph_bits(fpjit_graph *graph, fpjit_value x, const fpjit_spec *spec);
/* These two have the shape of `like`. Each entry is its block's in the grid, or its own row-major
 * place in its block. */
FPJIT_API fpjit_value fpjit_graph_spread(fpjit_graph *graph, fpjit_value grid, fpjit_value like,
                                         int64_t block_rows, int64_t block_columns);
FPJIT_API fpjit_value fpjit_graph_index(fpjit_graph *graph, fpjit_value like, int64_t block_rows,
                                        int64_t block_columns);
/* These three take lists of up to 256 values, and spread grids as IR text does. They give the entry
 * at an index, the index of the entry nearest to x, and the value whose cost is least. */
FPJIT_API fpjit_value fpjit_graph_lookup(fpjit_graph *graph, const fpjit_value *table, size_t count,
                                         fpjit_value index);
FPJIT_API fpjit_value fpjit_graph_nearest(fpjit_graph *graph, const fpjit_value *table,
                                          size_t count, fpjit_value x);
FPJIT_API fpjit_value fpjit_graph_best(fpjit_graph *graph, const fpjit_value *values,
                                       const fpjit_value *costs, size_t count);
FPJIT_API fpjit_value fpjit_graph_gemm(fpjit_graph *graph, fpjit_value a, fpjit_value b,
                                       const fpjit_gemm_options *options);
/* With a NULL name, the output takes its value's. */
FPJIT_API void fpjit_graph_output(fpjit_graph *graph, const char *name, fpjit_value x);

FPJIT_API fpjit_status fpjit_graph_check(const fpjit_graph *graph, fpjit_error *error);
FPJIT_API fpjit_status fpjit_graph_parse(const char *text, size_t length, fpjit_graph **graph,
                                         fpjit_error *error);
/* Text that parses back to the same graph. Free it with fpjit_free. */
FPJIT_API fpjit_status fpjit_graph_print(const fpjit_graph *graph, char **text, fpjit_error *error);

typedef enum fpjit_port {
    FPJIT_PORT_INPUT = 0,
    FPJIT_PORT_OUTPUT = 1,
    FPJIT_PORT_PARAMETER = 2
} fpjit_port;

/* Ports are counted in the order of their creation. Past the last, the name is NULL. */
FPJIT_API size_t fpjit_graph_port_count(const fpjit_graph *graph, fpjit_port port);
FPJIT_API const char *fpjit_graph_port_name(const fpjit_graph *graph, fpjit_port port,
                                            size_t index);
/* A new spec, for the caller to free. */
FPJIT_API fpjit_status fpjit_graph_port_spec(const fpjit_graph *graph, fpjit_port port,
                                             size_t index, fpjit_spec **spec, fpjit_error *error);

/* ---- Kernels: prepare once, run often ---- */

typedef struct fpjit_kernel fpjit_kernel;

/* Where a batch finds its matrices in a tensor. Member i takes the one that starts i steps from the
 * tensor's first entry, and the rules of fpjit_tensor_slice hold for each. With all zeros, every
 * member takes the whole tensor. */
typedef struct fpjit_window {
    int64_t rows, columns; /* Of each matrix. 0 stands for all that the tensor has. */
    int64_t row_step, column_step;
    /* For an input: member i goes indexes[i] steps instead. They are on the tensor's device. On a
     * GPU, one that leaves the tensor stops the kernel with a fault. */
    const int32_t *indexes;
} fpjit_window;

/* So many runs of one kernel, as for attention heads or experts. */
typedef struct fpjit_batch {
    size_t size;
    int64_t count;
    const fpjit_window *inputs, *outputs; /* One for each tensor. */
} fpjit_batch;

typedef struct fpjit_prepare_options {
    size_t size;
    fpjit_device device;
    /* Tensors like those that will be run: their memory is not read. Shapes and alignments
     * are hints, and 0 is no hint. Without an array, every tensor is taken to be dense. */
    const fpjit_tensor *inputs, *outputs;
    size_t input_count, output_count;
    /* For every product of the graph, as fpjit_schedules writes them. Keys may be left out.
     * Default: the tuned one for these shapes, else the heuristic's. */
    const char *schedule;
    const fpjit_batch *batch; /* Needed if runs will have one. Its windows are hints too. */
    /* If not 0, a product may read a prepacked input the slow way round, as a gradient must. */
    uint64_t allows_any_prepacked;
} fpjit_prepare_options;

typedef struct fpjit_arguments {
    size_t size;
    const fpjit_tensor *inputs, *outputs;
    size_t input_count, output_count;
    const float *parameters;
    size_t parameter_count;
    const uint64_t *seed; /* Needed if the graph rounds stochastically. */
    void *workspace;      /* Scratch memory on the kernel's device, for one run at a time. */
    size_t workspace_bytes;
    fpjit_stream stream;
    const double *parameters_f64; /* In place of `parameters`. */
    const fpjit_batch *batch;
} fpjit_arguments;

typedef struct fpjit_kernel_info {
    size_t size;
    int passes; /* Over the elements of its tensors. */
    size_t code_bytes;
    bool needs_seed;
    fpjit_device device;
} fpjit_kernel_info;

/* Compiles the graph, or finds it in a cache. The kernel is right for every shape. A prepacked
 * example must have the graph's spec, and be B as it was prepacked if a product reads it. */
FPJIT_API fpjit_status fpjit_prepare(fpjit_context *context, const fpjit_graph *graph,
                                     const fpjit_prepare_options *options, fpjit_kernel **kernel,
                                     fpjit_error *error);
FPJIT_API void fpjit_kernel_free(fpjit_kernel *kernel);
FPJIT_API fpjit_status fpjit_kernel_describe(const fpjit_kernel *kernel, fpjit_kernel_info *info,
                                             fpjit_error *error);

/* Of the kernel's products, in the graph's order, or NULL past the last. It is the kernel's own. */
FPJIT_API const char *fpjit_kernel_schedule(const fpjit_kernel *kernel, size_t product);
/* Likewise, which instructions multiply and add. The words are for people. */
FPJIT_API const char *fpjit_kernel_arithmetic(const fpjit_kernel *kernel, size_t product);

/* These two read only the shapes of the inputs, and of the batch. The first is for one member. A
 * workspace also serves any run in which no side is longer, and the batch no larger. */
FPJIT_API fpjit_status fpjit_kernel_output_shape(const fpjit_kernel *kernel,
                                                 const fpjit_arguments *arguments, size_t output,
                                                 int64_t *rows, int64_t *columns,
                                                 fpjit_error *error);
FPJIT_API fpjit_status fpjit_kernel_workspace(const fpjit_kernel *kernel,
                                              const fpjit_arguments *arguments, size_t *bytes,
                                              fpjit_error *error);

/* Never compiles or allocates. It checks everything first, so a refused run has written nothing.
 * On a GPU it returns once the work is on the stream, and may be captured into a CUDA graph. */
FPJIT_API fpjit_status fpjit_run(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                                 fpjit_error *error);
/* The same, but it finds a workspace if the arguments have none, and takes tensors in the host's
 * memory if the kernel is for the context's device. The threads are still the kernel's own. */
FPJIT_API fpjit_status fpjit_call(fpjit_context *context, const fpjit_kernel *kernel,
                                  const fpjit_arguments *arguments, fpjit_error *error);

/* ---- One-line calls ----
 *
 * Each builds a graph, prepares it for its tensors' device and calls it. Results follow inputs. */

typedef struct fpjit_cast_options {
    size_t size;
    const uint64_t *seed;
    const fpjit_tensor *scales; /* The result's grid in its scale format, in place of the rule's. */
    fpjit_stream stream;
    /* Likewise a grid in the spec of a zero point, and a 1 x 1 f32. To keep either, the result
     * needs that plane, even if its spec has none. */
    const fpjit_tensor *zeros, *tensor_scale;
    /* Two more results, from the same pass over x. */
    const fpjit_tensor *amax;      /* 1 x 1, of any unscaled spec: the largest magnitude in x. */
    const fpjit_tensor *transpose; /* The cast of x's transpose to this tensor's spec. */
    /* Weighs each squared error in the search of rule=mse or of a list of peaks. It has x's shape,
     * or is one row or one column, and is neither negative nor infinite. */
    const fpjit_tensor *importance;
} fpjit_cast_options;

typedef struct fpjit_matmul_options {
    size_t size;
    const float *alpha; /* Default: 1. */
    float beta;         /* With 0, the old contents of c are not read. */
    const fpjit_tensor *bias;
    const uint64_t *seed;
    fpjit_stream stream;
    const char *accumulator; /* These two are as in fpjit_gemm_options. */
    int promote;
    const char *schedule;         /* As in fpjit_prepare_options. */
    const fpjit_spec *quantize_a; /* If set, a is cast to it on its way into the product. */
    /* If set, a, b and c each hold so many matrices, one below the other as they are stored.
     * `transposed` then turns each matrix. The bias serves all, and so does a shared operand. */
    int64_t batch;
    bool shares_a, shares_b;
    const double *alpha_f64, *beta_f64; /* In place of alpha and beta, for a product in f64. */
} fpjit_matmul_options;

/* Casts x, of any spec, to the spec of q. */
FPJIT_API fpjit_status fpjit_quantize(fpjit_context *context, const fpjit_tensor *x,
                                      const fpjit_tensor *q, const fpjit_cast_options *options,
                                      fpjit_error *error);
FPJIT_API fpjit_status fpjit_dequantize(fpjit_context *context, const fpjit_tensor *q,
                                        const fpjit_tensor *y, const fpjit_cast_options *options,
                                        fpjit_error *error);
/* Casts x to `spec` and on to the spec of y, and stores nothing in between. */
FPJIT_API fpjit_status fpjit_simulate(fpjit_context *context, const fpjit_tensor *x,
                                      const fpjit_spec *spec, const fpjit_tensor *y,
                                      const fpjit_cast_options *options, fpjit_error *error);
/* Row i of y becomes row indexes[i] of the table, which may be prepacked, cast to the spec of y.
 * The indexes are on the table's device. Of the options it takes the seed and the stream. */
FPJIT_API fpjit_status fpjit_gather(fpjit_context *context, const fpjit_tensor *table,
                                    const int32_t *indexes, const fpjit_tensor *y,
                                    const fpjit_cast_options *options, fpjit_error *error);
/* c = cast(alpha * a * b + beta * c + bias) */
FPJIT_API fpjit_status fpjit_matmul(fpjit_context *context, const fpjit_tensor *a,
                                    const fpjit_tensor *b, const fpjit_tensor *c,
                                    const fpjit_matmul_options *options, fpjit_error *error);

/* ---- Better encoders ---- */

/* Error feedback, as in GPTQ. The columns of a layer's weights are rounded one by one, and each
 * first takes on a share of the errors of those before it. */
typedef struct fpjit_feedback {
    size_t size;
    /* Each column of x once, in the order of rounding. It is in the host's memory. */
    const int64_t *order;
    /* K x K, for K columns, with rows and columns in that order. Entry (t, s), for s < t, is the
     * share of step s's error that step t adds, and no other entry is read. For the inputs' second
     * moments H = F' D F, with D diagonal, it is the unit lower triangle F. */
    const fpjit_tensor *factor;
    /* If set, x holds so many matrices, one below the other, and so do the order and the factor. */
    int64_t batch;
} fpjit_feedback;

/* fpjit_quantize, which chooses every plane, and then other codes. Under a rotation the columns are
 * the rotated ones. A written format needs just one plane with an entry for each element, of up to
 * 12 bits. It waits for the stream, and gives neither `amax` nor `transpose`. */
FPJIT_API fpjit_status fpjit_quantize_with_feedback(fpjit_context *context, const fpjit_tensor *x,
                                                    const fpjit_tensor *q,
                                                    const fpjit_feedback *feedback,
                                                    const fpjit_cast_options *options,
                                                    fpjit_error *error);

/* A new spec: `like`, with the table of as many bits that loses least on these tensors together.
 * The table holds 0. `importances` is NULL, or has one for each tensor, as in fpjit_cast_options.
 * It waits for the stream. Of the options it takes the seed and the stream. */
FPJIT_API fpjit_status fpjit_fit_table(fpjit_context *context, const fpjit_tensor *tensors,
                                       const fpjit_tensor *importances, size_t count,
                                       const fpjit_spec *like, const fpjit_cast_options *options,
                                       fpjit_spec **fitted, fpjit_error *error);

/* ---- Prepacked weights ----
 *
 * A copy of a product's B, laid out for products with few rows on one device. Its values are B's,
 * so every promise about a result holds. The layout may change in any version: never save it. */

typedef struct fpjit_prepacked fpjit_prepacked;

typedef struct fpjit_prepack_options {
    size_t size;
    fpjit_stream stream;
} fpjit_prepack_options;

/* b is K x N, as fpjit_matmul takes it. The copy is on b's GPU, or else on the context's device. It
 * waits for the stream, so b may then be freed. */
FPJIT_API fpjit_status fpjit_prepack(fpjit_context *context, const fpjit_tensor *b,
                                     const fpjit_prepack_options *options,
                                     fpjit_prepacked **prepacked, fpjit_error *error);
/* A view that lasts as long as the copy. Any call may read it, as it is or transposed. */
FPJIT_API fpjit_status fpjit_prepacked_tensor(const fpjit_prepacked *prepacked,
                                              fpjit_tensor *tensor, size_t tensor_size,
                                              fpjit_error *error);
FPJIT_API void fpjit_prepacked_free(fpjit_prepacked *prepacked);

/* ---- Other libraries' orders of bits ---- */

/* Records of one size, with no gaps between them, in the host's memory. */
typedef struct fpjit_records {
    void *data;
    size_t record_bytes;
} fpjit_records;

#define FPJIT_MOST_RECORD_BYTES 512
/* Added to an origin, it inverts the bit. */
#define FPJIT_INVERTED 32768

/* Each side has up to FPJIT_MOST_PLANES arrays. Its bits are numbered through one record of each
 * array in turn, lowest bit first. Those records take up to FPJIT_MOST_RECORD_BYTES together. */
typedef struct fpjit_shuffle {
    size_t size;
    const fpjit_records *sources, *targets;
    size_t source_count, target_count;
    const uint16_t *origins; /* For each bit of the targets, the number of a bit of the sources. */
} fpjit_shuffle;

/* Moves the bits of so many records, as from a ggml block to a tensor's planes. It compiles a
 * kernel for the order, which runs on the CPU. No target may overlap another array. */
FPJIT_API fpjit_status fpjit_shuffle_bits(fpjit_context *context, const fpjit_shuffle *shuffle,
                                          size_t records, fpjit_error *error);

/* ---- Schedules and tuning ----
 *
 * A schedule says how a product is computed: its loops, tiles and split over threads. On the CPU
 * none changes a bit of the result. Products are counted in the graph's order. */

/* The legal schedules that suit these shapes, a line each, with the heuristic's first. Free the
 * text with fpjit_free. */
FPJIT_API fpjit_status fpjit_schedules(fpjit_context *context, const fpjit_graph *graph,
                                       const fpjit_prepare_options *options, size_t product,
                                       char **text, fpjit_error *error);

/* It lasts until the callback returns. */
typedef struct fpjit_candidate {
    size_t size;
    size_t product;
    const char *schedule;
    const char *failure;  /* NULL, or why it was passed over. */
    double seconds;       /* For one run of the whole kernel. */
    double operations;    /* 2 M N K, summed over the kernel's products. */
    double spent_seconds; /* Of the budget, so far. */
    bool is_heuristic;
    bool is_winner;   /* The winner comes once more, as its product's last. */
    bool is_recorded; /* A winner is not, if there was no time to compare it with another. */
    bool is_tie;      /* In the ranking: it was not shown to be slower than the winner. */
    /* The rest is set for a winner. */
    const char *summary;    /* All that follows, as lines for people. */
    const char *arithmetic; /* As fpjit_kernel_arithmetic gives it. */
    /* The speed of the best other schedule over the heuristic's, and its 95% interval. All are 0 if
     * no final race was run. */
    double gain, least_gain, most_gain;
    /* The time to read the inputs, and that of the multiplications alone, as measured. They are 0
     * on a GPU. No schedule can beat the larger. */
    double reading_seconds, arithmetic_seconds;
    size_t tried_count, schedule_count;
} fpjit_candidate;

/* Returns false to stop. The best so far then wins. */
typedef bool fpjit_candidate_callback(void *user, const fpjit_candidate *candidate);

typedef struct fpjit_tune_options {
    size_t size;
    /* The device, and tensors that give the shapes and layouts. Their memory is not touched. */
    const fpjit_prepare_options *prepare;
    double budget_seconds; /* Default: 10. */
    fpjit_candidate_callback *report;
    void *user;
    /* Hears each of a product's candidates again once it has a winner: that first, then the others
     * by speed, then the failures. Their times are then comparable. Its result is ignored. */
    fpjit_candidate_callback *rank;
} fpjit_tune_options;

/* Times schedules for each product of the graph, and records the winners in the context and its
 * cache directory. They then serve any graph's products of the same specs, layouts and accumulator
 * at about those shapes, on the same kind of device. With a pinned schedule, it only times that. */
FPJIT_API fpjit_status fpjit_tune(fpjit_context *context, const fpjit_graph *graph,
                                  const fpjit_tune_options *options, fpjit_error *error);

/* All winners, as text. Free it with fpjit_free. */
FPJIT_API fpjit_status fpjit_tuning_export(fpjit_context *context, char **text, fpjit_error *error);
/* Records a table's entries, or none if it has a mistake. `entries` may be NULL. */
FPJIT_API fpjit_status fpjit_tuning_import(fpjit_context *context, const char *text, size_t length,
                                           size_t *entries, fpjit_error *error);
/* Forgets all winners, which fpjit_cache_clear keeps. */
FPJIT_API fpjit_status fpjit_tuning_clear(fpjit_context *context, fpjit_error *error);

/* ---- Kernels that ship without a compiler ----
 *
 * These need a context with `export_targets`. A bundle serves the version of fpjit that made it. */

/* Compiles IR text for all those targets, with what prepacking it needs, and loads nothing. Give
 * examples in the host's memory. One whose codes' layout is FPJIT_LAYOUT_PREPACKED stands for
 * weights that will be prepacked. The header gets the text under this name, a C identifier. */
FPJIT_API fpjit_status fpjit_export_program(fpjit_context *context, const char *name,
                                            const char *text, size_t length,
                                            const fpjit_prepare_options *options,
                                            fpjit_error *error);

typedef enum fpjit_export_kind {
    FPJIT_EXPORT_BUNDLE = 0,
    FPJIT_EXPORT_OBJECT = 1, /* For the linker. It defines NAME_bundle and NAME_bundle_bytes. */
    FPJIT_EXPORT_HEADER = 2  /* It declares those, and has each program as NAME_PROGRAM. */
} fpjit_export_kind;

/* All that the context has compiled for its targets so far. Free the output with fpjit_free. */
FPJIT_API fpjit_status fpjit_export(fpjit_context *context, const char *name,
                                    fpjit_export_kind kind, char **output, size_t *length,
                                    fpjit_error *error);

/* ---- Training helpers ---- */

/* Delayed scaling: one power-of-two scale for a tensor, from a history of its largest magnitudes.
 * Its numbers stay on the device that last used it. Use it from one thread and stream at a time. */
typedef struct fpjit_scaling fpjit_scaling;

typedef struct fpjit_scaling_options {
    size_t size;
    int window; /* How many maxima it keeps. Default: 1. */
    int margin; /* Binades to leave free below the format's largest value. */
    bool never_in_time;
} fpjit_scaling_options;

typedef struct fpjit_scaling_info {
    size_t size;
    const fpjit_spec *spec; /* Of what it casts to, with block=tensor. It is the state's own. */
    int window, margin;
    uint64_t count; /* Of all casts so far. */
    bool never_in_time, is_warming_up, is_in_time;
} fpjit_scaling_info;

/* The spec is unscaled, or has block=tensor and an f32 scale. */
FPJIT_API fpjit_status fpjit_scaling_create(const fpjit_spec *spec,
                                            const fpjit_scaling_options *options,
                                            fpjit_scaling **state, fpjit_error *error);
FPJIT_API void fpjit_scaling_free(fpjit_scaling *state);
FPJIT_API fpjit_status fpjit_scaling_describe(const fpjit_scaling *state, fpjit_scaling_info *info,
                                              fpjit_error *error);
FPJIT_API void fpjit_scaling_allow_in_time(fpjit_scaling *state, bool allows);
/* Updates the scale, casts x to q with it, and records x's largest magnitude. On a GPU it first
 * waits for the state's last cast, as fpjit_scaling_describe does, but for no later work. q has the
 * state's spec, and its one scale becomes scale_inv. Of the options it takes the seed, the stream
 * and `transpose`. */
FPJIT_API fpjit_status fpjit_scaling_quantize(fpjit_context *context, fpjit_scaling *state,
                                              const fpjit_tensor *x, const fpjit_tensor *q,
                                              const fpjit_cast_options *options,
                                              fpjit_error *error);

/* Several states, usually one in each process, that take every maximum together. */
typedef struct fpjit_scaling_group {
    size_t size;
    const fpjit_tensor *amax; /* One f32 on x's device. A cast writes x's largest magnitude here. */
    /* Replaces that by the group's largest, in order with the cast's stream. It should count NaN as
     * infinity, because collectives disagree on NaN. False fails the cast. */
    bool (*reduce)(void *user);
    void *user;
} fpjit_scaling_group;

/* fpjit_scaling_quantize with the group's maximum in place of x's. It calls `reduce` once: before
 * the cast if the state is in time, else after it. */
FPJIT_API fpjit_status fpjit_scaling_quantize_in_group(fpjit_context *context, fpjit_scaling *state,
                                                       const fpjit_scaling_group *group,
                                                       const fpjit_tensor *x, const fpjit_tensor *q,
                                                       const fpjit_cast_options *options,
                                                       fpjit_error *error);
/* Waits for the stream that last used the state. `maxima` has room for the window, and gets the
 * newest first, then zeros. Any of the three may be NULL. */
FPJIT_API fpjit_status fpjit_scaling_read(const fpjit_scaling *state, float *scale,
                                          float *scale_inv, float *maxima, fpjit_error *error);
/* Text that restores the state on any machine. Free it with fpjit_free. */
FPJIT_API fpjit_status fpjit_scaling_save(const fpjit_scaling *state, char **text,
                                          fpjit_error *error);
FPJIT_API fpjit_status fpjit_scaling_restore(const char *text, size_t length, fpjit_scaling **state,
                                             fpjit_error *error);

/* The n from -31 to 31 for which x * 2^n loses least in an unscaled spec. It waits for the stream.
 * Of the options it takes the seed and the stream. */
FPJIT_API fpjit_status fpjit_best_log2_scale(fpjit_context *context, const fpjit_tensor *x,
                                             const fpjit_spec *spec,
                                             const fpjit_cast_options *options, int *log2_scale,
                                             fpjit_error *error);

typedef struct fpjit_dge_options {
    size_t size;
    float k, limit; /* Both positive. Defaults: 5 and 3. */
    fpjit_stream stream;
} fpjit_dge_options;

/* The differentiable gradient estimator of an unscaled spec at x, cast to the spec of y. */
FPJIT_API fpjit_status fpjit_dge(fpjit_context *context, const fpjit_tensor *x,
                                 const fpjit_spec *spec, const fpjit_tensor *y,
                                 const fpjit_dge_options *options, fpjit_error *error);

/* ---- What a cast loses ---- */

/* An error is a value less its round trip, which is in f32 unless the value is f64 or int32. If a
 * round trip is not finite, the three errors are infinite. Sums are in f64, in no fixed order. */
typedef struct fpjit_loss {
    size_t size;
    uint64_t values;
    uint64_t bytes;      /* Of the cast tensor, with its padding, scales and zero points. */
    uint64_t not_finite; /* Values of x. If there are any, all from `noise` on is left at 0. */
    double signal;       /* The sum of the finite values' squares. */
    double noise;        /* The sum of the errors' squares. */
    double error_sum, largest_error; /* Of their magnitudes. */
    /* Under a rotation these two count rotated values. */
    uint64_t clipped; /* More than half a step past either end of the format's scaled range. */
    uint64_t flushed; /* Not zero, but rounded to it. */
    uint64_t became_not_finite; /* Only fpjit_compare counts these. */
} fpjit_loss;

/* Fills a loss for each spec, from a kernel that stores no codes. Set the first loss's size. It
 * waits for the stream. Of the options it takes the seed and the stream. */
FPJIT_API fpjit_status fpjit_measure(fpjit_context *context, const fpjit_tensor *x,
                                     const fpjit_spec *const *specs, size_t count,
                                     const fpjit_cast_options *options, fpjit_loss *losses,
                                     fpjit_error *error);
/* The same for a tensor y of x's shape, such as a cast that is already stored. The errors leave out
 * the values of x that are not finite, `bytes` is of y's planes, and nothing is clipped or flushed.
 */
FPJIT_API fpjit_status fpjit_compare(fpjit_context *context, const fpjit_tensor *x,
                                     const fpjit_tensor *y, const fpjit_cast_options *options,
                                     fpjit_loss *loss, fpjit_error *error);
/* What a cast to `spec` would round: x rotated, over its scales, plus its zero points. That is cast
 * to the spec of y. Of the options it takes the seed and the stream. */
FPJIT_API fpjit_status fpjit_prescale(fpjit_context *context, const fpjit_tensor *x,
                                      const fpjit_spec *spec, const fpjit_tensor *y,
                                      const fpjit_cast_options *options, fpjit_error *error);

/* ---- Inspection ---- */

typedef enum fpjit_stage {
    FPJIT_STAGE_SOURCE = 0, /* LLVM IR, or CUDA C */
    FPJIT_STAGE_GRAPH = 1,  /* IR text, with the fused passes in comments */
    FPJIT_STAGE_LANES = 2,
    FPJIT_STAGE_ASM = 3,   /* PTX, for a GPU */
    FPJIT_STAGE_OBJECT = 4 /* A cubin, for a GPU */
} fpjit_stage;

typedef struct fpjit_emit_options {
    size_t size;
    /* An instruction set, a GPU architecture such as "sm_90a", or a device: "cpu" or "cuda:0".
     * Default: the device in `prepare`. */
    const char *target;
    fpjit_stage stage;
    const fpjit_prepare_options *prepare;
} fpjit_emit_options;

/* One stage of a compilation, followed by a NUL. Free it with fpjit_free. */
FPJIT_API fpjit_status fpjit_emit(fpjit_context *context, const fpjit_graph *graph,
                                  const fpjit_emit_options *options, char **output, size_t *length,
                                  fpjit_error *error);

/* Returns false to stop. The report then covers what was done. */
typedef bool fpjit_progress(void *user, uint64_t done, uint64_t total);

typedef struct fpjit_verify_options {
    size_t size;
    /* About how many inputs to try, spread over f32. Default: all 2^32, or 2^19 if the format is a
     * written one. */
    uint64_t samples;
    uint64_t seed; /* For a stochastic spec. */
    fpjit_progress *progress;
    void *user;
} fpjit_verify_options;

typedef struct fpjit_verify_report {
    size_t size;
    uint64_t checked, mismatches;
    /* One of the mismatches, if there are any. If the scale is right, its codes are those of the
     * zero point or the tensor scale that is not. */
    uint32_t input_bits;
    uint64_t code, expected_code, scale_code, expected_scale_code;
    const char *plane; /* Of a written format: where the code is. It lives as long as the spec. */
} fpjit_verify_report;

/* Holds the cast from f32 on the context's device against the reference, and a written format's
 * decoder too. A mismatch is reported, not an error. */
FPJIT_API fpjit_status fpjit_verify(fpjit_context *context, const fpjit_spec *spec,
                                    const fpjit_verify_options *options,
                                    fpjit_verify_report *report, fpjit_error *error);

#ifdef __cplusplus
}
#endif

#endif

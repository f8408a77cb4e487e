/* One format along an axis of magnitudes: its values, its relative error and a tensor's histogram.
 * The error is measured, by a cast of samples along the axis. */
#include "explore/svg.h"
#include "explore/sweep.h"

#include <math.h>
#include <stdlib.h>

enum { LEFT = 84, RIGHT = 884, WIDTH = 910, TOP = 84, FLOOR = 400, HEIGHT = 456, RUG = 12 };
enum {
    COLUMNS = RIGHT - LEFT,
    COLUMN_SAMPLES = 32,
    SAMPLES = COLUMNS * COLUMN_SAMPLES,
    BINS = 100
};
enum { BF16_INFINITY = 0x7f80 };

static const fpjit_device host = {FPJIT_CPU};
static const uint64_t seed = 0;

typedef struct picture {
    const fpjit_spec *spec;
    fpjit_spec_info info;
    fpjit_plot_options options;
    fpjit_spec *element, *f64, *coarse;
    ruler binades; /* In base-2 logarithms. */
    fpjit_loss loss;
    uint64_t counts[BF16_INFINITY], count;          /* By the top bits of each scaled magnitude. */
    double inputs[2][SAMPLES], outputs[2][SAMPLES]; /* Positive, then negative. */
} picture;

static double coarse_binade(int code)
{
    return log2(ldexp((code & 127) + (code > 127 ? 128 : 0), (code > 127 ? code >> 7 : 1) - 134));
}

static bool count_magnitudes(picture *p, const fpjit_tensor *scaled, fpjit_error *error)
{
    enum { PIECE = 4096 };
    uint16_t piece[PIECE];
    size_t values = scaled->codes.bytes / sizeof *piece;
    for (size_t first = 0; first < values; first += PIECE) {
        size_t count = values - first < PIECE ? values - first : PIECE;
        if (fpjit_memory_copy(host, piece, scaled->device, (uint16_t *)scaled->codes.data + first,
                              count * sizeof *piece, p->options.stream, error))
            return false;
        for (size_t i = 0; i < count; i++) {
            int magnitude = piece[i] & 0x7fff;
            if (magnitude > 0 && magnitude < BF16_INFINITY) {
                p->counts[magnitude]++;
                p->count++;
            }
        }
    }
    return true;
}

static bool read_tensor(fpjit_context *context, picture *p, fpjit_error *error)
{
    const fpjit_tensor *x = p->options.tensor;
    fpjit_cast_options options = {sizeof options, &seed, .stream = p->options.stream};
    fpjit_tensor scaled = {0};
    p->loss.size = sizeof p->loss;
    bool done = !fpjit_measure(context, x, &p->spec, 1, &options, &p->loss, error) &&
                !fpjit_tensor_allocate_on(x->device, &scaled, sizeof scaled, p->coarse,
                                          x->transposed ? x->columns : x->rows,
                                          x->transposed ? x->rows : x->columns, error) &&
                !fpjit_prescale(context, x, p->spec, &scaled, &options, error) &&
                count_magnitudes(p, &scaled, error);
    fpjit_tensor_free(&scaled);
    return done;
}

/* It holds the format with a margin, the tensor's largest value, and all but its least 2%. */
static void choose_range(picture *p)
{
    double least = log2(p->info.least_positive) - 3;
    double most = log2(fmax(p->info.largest, -p->info.lowest)) + 2;
    uint64_t below = 0;
    for (int code = 1; code < BF16_INFINITY; code++) {
        below += p->counts[code];
        if (p->counts[code] && below > p->count / 50) {
            least = fmin(least, coarse_binade(code));
            most = fmax(most, coarse_binade(code + 1));
        }
    }
    p->binades = (ruler){floor(least), ceil(most), LEFT, RIGHT};
}

static bool round_samples(fpjit_context *context, picture *p, fpjit_error *error)
{
    for (int i = 0; i < SAMPLES; i++) {
        /* Even spacing could fall in step with the format's own. */
        double place = (i + fmod(i * (double)i * 0.6180339887498949, 1)) / (double)SAMPLES;
        p->inputs[0][i] = exp2(p->binades.least + place * (p->binades.most - p->binades.least));
        p->inputs[1][i] = p->info.lowest < 0 ? -p->inputs[0][i] : p->inputs[0][i];
    }
    fpjit_tensor x = {sizeof x, p->f64, 2, SAMPLES, {p->inputs, sizeof p->inputs}}, y = x;
    y.codes.data = p->outputs;
    fpjit_cast_options options = {sizeof options, &seed};
    return !fpjit_simulate(context, &x, p->element, &y, &options, error);
}

/* The logarithm of the largest in a column of pixels. An overflow's is infinite. */
static double column_error(const picture *p, int column)
{
    double largest = 0;
    for (int side = 0; side < 2; side++) {
        for (int i = column * COLUMN_SAMPLES; i < (column + 1) * COLUMN_SAMPLES; i++) {
            double ratio = fabs(p->outputs[side][i] / p->inputs[side][i] - 1);
            largest = isnan(ratio) ? INFINITY : fmax(largest, ratio);
        }
    }
    return log10(largest);
}

static void draw_histogram(const chart *c, const picture *p)
{
    double bins[BINS] = {0}, tallest = 0,
           width = (p->binades.most - p->binades.least) / (double)BINS;
    for (int code = 1; code < BF16_INFINITY; code++) {
        double start = (coarse_binade(code) - p->binades.least) / width;
        double end = (coarse_binade(code + 1) - p->binades.least) / width;
        for (int bin = (int)fmax(start, 0); bin < end && bin < BINS; bin++) {
            bins[bin] +=
                (double)p->counts[code] * (fmin(end, bin + 1) - fmax(start, bin)) / (end - start);
            tallest = fmax(tallest, bins[bin]);
        }
    }
    fprintf(c->stream, "<path fill=\"#9aa4af\" fill-opacity=\"0.45\" d=\"M%d %d", LEFT, FLOOR);
    for (int bin = 0; bin < BINS && tallest > 0; bin++)
        fprintf(c->stream, "V%.1fh%d", c->up.start - 0.9 * (FLOOR - TOP) * bins[bin] / tallest,
                COLUMNS / BINS);
    fprintf(c->stream, "V%dz\"/>\n", FLOOR);
}

static void draw_values(const chart *c, const picture *p)
{
    bool is_marked[COLUMNS + 1] = {false};
    for (int side = 0; side < 2; side++)
        for (const double *y = p->outputs[side]; y < p->outputs[side] + SAMPLES; y++)
            if (isfinite(*y) && *y != 0)
                is_marked[lround(ruler_place(&c->across, log2(fabs(*y)))) - LEFT] = true;
    fputs("<path stroke=\"" ORANGE "\" stroke-width=\"1.2\" d=\"", c->stream);
    for (int column = 0; column <= COLUMNS; column++)
        if (is_marked[column])
            fprintf(c->stream, "M%d %dv-%d", LEFT + column, FLOOR, RUG);
    fputs("\"/>\n", c->stream);
}

static void draw_errors(const chart *c, const picture *p)
{
    fputs("<path fill=\"none\" stroke=\"" BLUE
          "\" stroke-width=\"1.4\" stroke-linejoin=\"round\" d=\"",
          c->stream);
    for (int column = 0; column < COLUMNS; column++)
        fprintf(c->stream, "%c%d.5 %.1f", column ? 'L' : 'M', LEFT + column,
                fmin(ruler_place(&c->up, column_error(p, column)), FLOOR - RUG - 3));
    fputs("\"/>\n", c->stream);
}

static void draw_axes(const chart *c, const picture *p)
{
    int stride = (int)exp2(ceil(log2(fmax(1, (p->binades.most - p->binades.least) / 14))));
    for (int power = (int)ceil(p->binades.least / stride) * stride; power <= p->binades.most;
         power += stride) {
        char label[32];
        if (power >= 0 && power < 17)
            snprintf(label, sizeof label, "%d", 1 << power);
        else if (power < 0 && power > -11)
            snprintf(label, sizeof label, "1/%d", 1 << -power);
        else
            snprintf(label, sizeof label, "2^%d", power);
        chart_mark_across(c, power, label);
    }
    chart_mark_ratios(c);
    chart_name_axes(c, p->info.scale ? "magnitude, over its block's scale" : "magnitude",
                    "relative error of rounding");
}

static void draw_key(FILE *stream, double x, const char *colour, const char *label)
{
    fprintf(stream, "<rect x=\"%g\" y=\"%d\" width=\"10\" height=\"10\" fill=\"%s\"/>\n", x,
            TOP - 22, colour);
    svg_text(stream, (point){x + 15, TOP - 13}, ANCHOR_START, INK, label, 76);
}

static void draw_heading(FILE *stream, const picture *p)
{
    char subtitle[256];
    int length =
        p->info.definition
            ? snprintf(subtitle, sizeof subtitle,
                       "%.4g bits. These are the values that any block may have.",
                       p->info.bits_per_value)
            : snprintf(subtitle, sizeof subtitle, "%d bits, from %g to %g, and as small as %g.",
                       p->info.bits, p->info.lowest, p->info.largest, p->info.least_positive);
    figures f = figures_of(&p->loss);
    size_t room = sizeof subtitle - (size_t)length;
    if (p->loss.not_finite)
        snprintf(subtitle + length, room, " The tensor holds NaN or infinity.");
    else if (p->loss.values)
        snprintf(subtitle + length, room,
                 " On the tensor: %.1f dB SQNR, %.2f%% clipped, %.2f%% flushed to zero.",
                 f.of[SQNR], 100 * f.of[CLIPPED], 100 * f.of[FLUSHED]);
    svg_begin(stream, (point){WIDTH, HEIGHT}, label_of(p->spec).text, subtitle);
    draw_key(stream, LEFT, BLUE, "relative error");
    draw_key(stream, LEFT + 110, ORANGE, "the format's values");
    if (p->options.tensor)
        draw_key(stream, LEFT + 260, "#cdd2d8", p->options.name ? p->options.name : "the tensor");
}

static bool print_picture(FILE *stream, const void *argument, fpjit_error *error)
{
    (void)error;
    const picture *p = argument;
    /* The floor is a little below the format's best precision. */
    int precision =
        p->info.is_integer || p->info.table_size ? p->info.bits : p->info.mantissa_bits + 2;
    chart c = {stream, p->binades, {-0.7 - precision * log10(2), 0.1, FLOOR, TOP}};
    draw_heading(stream, p);
    draw_axes(&c, p);
    if (p->options.tensor)
        draw_histogram(&c, p);
    draw_errors(&c, p);
    draw_values(&c, p);
    svg_end(stream);
    return true;
}

static bool print_picture_plainly(FILE *stream, const void *p, fpjit_error *error)
{
    return print_plainly(stream, print_picture, p, error);
}

static bool make_picture(fpjit_context *context, picture *p, char **svg, fpjit_error *error)
{
    if (p->info.bits == 64)
        return REFUSE(error, "f64 is what errors are measured in, so it has none to draw");
    if (p->info.definition && p->info.bits == 32)
        return REFUSE(error, "the decoder of %s has no fixed table of values to draw",
                      fpjit_spec_name(p->spec));
    if (fpjit_spec_parse(p->info.element, &p->element, error) ||
        fpjit_spec_parse("f64", &p->f64, error) ||
        fpjit_spec_parse("bf16:round=zero", &p->coarse, error) ||
        (p->options.tensor && !read_tensor(context, p, error)))
        return false;
    choose_range(p);
    return round_samples(context, p, error) &&
           print_to_memory(svg, print_picture_plainly, p, error);
}

fpjit_status fpjit_plot_format(fpjit_context *context, const fpjit_spec *spec,
                               const fpjit_plot_options *options, char **svg, fpjit_error *error)
{
    REQUIRE(svg, error);
    *svg = NULL;
    REQUIRE(context, error);
    REQUIRE(spec, error);
    fpjit_plot_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_plot_options", error));
    picture *p = calloc(1, sizeof *p);
    if (!p)
        return FAIL_MEMORY(error);
    p->spec = spec;
    p->info = spec_info(spec);
    p->options = o;
    fpjit_error cause;
    bool done = make_picture(context, p, svg, &cause);
    fpjit_spec_free(p->element);
    fpjit_spec_free(p->f64);
    fpjit_spec_free(p->coarse);
    free(p);
    return done ? FPJIT_OK : error_hand_over(&cause, error);
}

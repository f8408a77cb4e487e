#include "harness.h"

#include <math.h>
#include <stdio.h>

Test(spec, has_one_canonical_spelling)
{
    static const char *const spellings[][2] = {
        {" E3M1 : Bias = 5 , NaN = FNUZ\r\n", "e3m1:bias=5,nan=fnuz"},
        {"e3m1:nan=fnuz,\xc2\xa0"
         "bias=+5",
         "e3m1:bias=5,nan=fnuz"},
        {"e4m3:bias=7,nan=fn,round=even,overflow=clamp,subnormals=yes", "e4m3"},
        {"e8m23", "f32"},
        {"float32", "f32"},
        {"fp16", "f16"},
        {"torch.bfloat16", "bf16"},
        {"e8m10", "tf32"},
        {"double", "f64"},
        {"int32", "int32"},
        {"ue8m0", "e8m0"},
        {"float8_e8m0fnu", "e8m0"},
        {"ue8m0:nan=fn", "ue8m0:nan=fn"},
        {"f16:nan=fn", "e5m10:nan=fn"},
        {"e4m3fn", "e4m3"},
        {"float8_143", "e4m3:nan=fnuz"},
        {"float8_152", "e5m2:nan=fnuz"},
        {"float8_e4m3", "e4m3:nan=ieee"},
        {"float8_e4m3b11fnuz", "e4m3:bias=11,nan=fnuz"},
        {"float4_e2m1fn", "e2m1"},
        {"binary8p3se", "e5m2:nan=p3109"},
        {"binary8p4sf", "e4m3:nan=fnuz"},
        {"binary8p1ue", "ue8m0:nan=p3109"},
        {"binary6p3uf", "ue4m2:bias=8"},
        {"mxfp8", "e4m3:block=32,scale=e8m0"},
        {"mxfp8_e4m3", "e4m3:block=32,scale=e8m0"},
        {"mxfp8_e5m2", "e5m2:block=32,scale=e8m0"},
        {"mxfp6_e2m3", "e2m3:block=32,scale=e8m0"},
        {"mxfp6", "e2m3:block=32,scale=e8m0"},
        {"mxfp6_e3m2", "e3m2:block=32,scale=e8m0"},
        {"mxint8", "int8:bias=6,block=32,scale=e8m0"},
        {"mxfp4:rule=fit,round=stochastic", "e2m1:round=stochastic,block=32,scale=e8m0,rule=fit"},
        {"mxfp4:block=1x16,scale=e4m3,rule=absmax", "e2m1:block=16,scale=e4m3"},
        {"e2m2:block=16,scale=(ue5m3:bias=20)", "e2m2:block=16,scale=(ue5m3:bias=20)"},
        {"e5m2:block=col,overflow=ieee,scale=(f32)", "e5m2:overflow=ieee,block=col"},
        {"uint4:overflow=saturate,block=128X128", "uint4:block=128x128"},
        {"nvfp4", "e2m1:block=16,scale=e4m3,tensor_scale=yes"},
        {"nvfp4:tensor_scale=no,reciprocal=no,peak=6,rotate=1", "e2m1:block=16,scale=e4m3"},
        {"nvfp4_torchao",
         "e2m1:block=16,scale=e4m3,tensor_scale=yes,min_scale=0.015625,reciprocal=yes"},
        {"mxfp4:rotate=1x32, peak=( 6.0, 4e0 )", "e2m1:block=32,scale=e8m0,peak=(6,4),rotate=32"},
        {"mxfp8:peak=(256),min_scale=0x1p-2", "e4m3:block=32,scale=e8m0,peak=256,min_scale=0.25"},
        {"bf16:rotate=8X1", "bf16:rotate=8x1"},
        {"uint4:zeros=yes,rule=minmax,block=32", "uint4:block=32,rule=minmax"},
        {"int8:zeros=yes,block=row", "int8:block=row,rule=minmax"},
        {"int8:zeros=supplied,block=row", "int8:block=row,zeros=supplied"},
        {"int8:zeros=supplied,block=row,rule=minmax", "int8:block=row,rule=minmax"},
        {"Table : round=up, values=(-1.0, -0,\r\n +.5, 1E3)",
         "table:values=(-1,-0,0.5,1000),round=up"},
    };
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        cr_expect_str_eq(fpjit_spec_text(spec_named(spellings[i][0])), spellings[i][1]);
        cr_expect_eq(spec_named(spellings[i][0]), spec_named(spellings[i][1]), "%s",
                     spellings[i][0]);
    }
}

Test(spec, random_specs_parse_back_to_themselves)
{
    dice d = {1};
    for (int i = 0; i < 20000; i++) {
        spec type = roll_format(&d, (format_wish){1, 32, -1, -1, false, true});
        type = i % 2 ? roll_scaled(&d, &type) : type;
        spec again = must_parse(spec_spell(&type).text);
        cr_assert(spec_equal(&type, &again), "%s", spec_spell(&type).text);
    }
}

Test(spec, random_recipes_parse_back_to_themselves)
{
    dice d = {4};
    for (int i = 0; i < 2000; i++) {
        spec type = i % 4 ? roll_recipe(&d, (extent){64, 64}) : roll_table(&d, i / 4 % 8);
        type = i % 3 ? type : spec_transposed(&type);
        spec again = must_parse(spec_spell(&type).text);
        cr_assert(spec_equal(&type, &again), "%s", spec_spell(&type).text);
    }
}

Test(spec, a_table_holds_256_values_of_the_longest_spelling)
{
    char written[SPEC_TEXT_BYTES] = "table:block=2147483647x2147483647,values=(";
    size_t length = strlen(written);
    for (uint32_t i = 1; i < LARGEST_TABLE; i++)
        length += (size_t)snprintf(written + length, sizeof written - length, "%.9g,",
                                   float_of_bits(0x8da24260 - 3 * i));
    snprintf(written + length, sizeof written - length, "1)");
    const fpjit_spec *table = spec_named(written);
    cr_expect_eq(spec_named(fpjit_spec_text(table)), table);
    cr_expect_eq(table->value.element.bits, 8);

    fpjit_spec *longer = NULL;
    fpjit_error error;
    snprintf(written + length, sizeof written - length, "1,2)");
    FAILS(fpjit_spec_parse(written, &longer, &error), FPJIT_ERROR_SPEC, "256 numbers at most");
}

Test(spec, errors_name_the_cause)
{
    static const char *const cases[][2] = {
        {"", "empty"},
        {"fp8", "unknown format 'fp8'; the choices are eXmY"},
        {"e4m3:colour=red", "unknown key 'colour'; the choices are bias, nan, values, es, round"},
        {"e4m3:bias=1,bias=1", "'bias' is given twice"},
        {"e4m3:", "expected key=value"},
        {"e4m3:bias", "expected key=value"},
        {"e4m3:bias=1.5", "whole number"},
        {"e4m3:round=nearest", "even, away, half-up, half-zero, zero, up, down, odd, stochastic"},
        {"e9m2", "1 to 8 exponent bits"},
        {"e0m3", "1 to 8 exponent bits"},
        {"e2m24", "0 to 23 mantissa"},
        {"e99999999999999999999m1", "1 to 8 exponent bits"},
        {"int1", "2 to 16 bits"},
        {"uint32", "2 to 16 bits"},
        {"e4m3:bias=148", "the bias may be -112 to 147"},
        {"int8:bias=-121", "the bias may be -120 to 149"},
        {"e8m23:nan=fn", "no bias keeps"},
        {"e1m0:nan=fn", "no positive finite value"},
        {"e1m2:nan=ieee", "needs 2 exponent bits"},
        {"ue4m4:nan=fnuz", "needs a sign bit"},
        {"e8m0:bias=100", "OCP's scale type"},
        {"e8m0:nan=none", "the bias may be 128 to 150"},
        {"ue8m0:bias=127", "OCP's"},
        {"f64:round=zero", "take no keys"},
        {"int32:block=32", "take no keys"},
        {"int8:nan=fn", "has no NaN"},
        {"int8:overflow=ieee", "always saturate"},
        {"int8:subnormals=no", "no subnormals"},
        {"e4m3:rbits=8", "needs round=stochastic"},
        {"e4m3:round=stochastic,rbits=25", "from 1 to 24"},
        {"ue1m1:nan=p3109,subnormals=no", "all of this format's values are subnormal"},
        {"e4m3:scale=e8m0", "scaling needs block"},
        {"e4m3:rule=fit", "scaling needs block"},
        {"e4m3:block=0", "N, RxC, row, col, tensor"},
        {"e4m3:block=4x", "unknown block"},
        {"e4m3:block=99999999999", "unknown block"},
        {"mxfp4:rule=best", "floor, fit, ceil, even, absmax, minmax"},
        {"mxfp4:scale=e2m1", "has a NaN"},
        {"mxfp4:scale=int8", "has a NaN"},
        {"mxfp4:scale=f64", "up to 32 bits"},
        {"mxfp4:scale=mxfp8", "not itself scaled"},
        {"mxfp4:scale=(e4m3:round=stochastic)", "stochastically"},
        {"mxfp4:scale=(e4m3:overflow=ieee)", "always saturate"},
        {"mxfp4:scale=e4m3:bias=3", "needs brackets"},
        {"mxfp4:scale=(e4m3", "brackets do not match"},
        {"e4m3:bias=\xe2\x88\x92"
         "1",
         "not printable ASCII"},
        {"binary12p2se", "1 to 8 exponent bits"},
        {"table", "needs 2 to 256 values"},
        {"table:values=(1)", "needs 2 to 256 values"},
        {"table:values=()", "not a finite number"},
        {"table:values=(0,,1)", "'' is not a finite number"},
        {"table:values=(0,inf)", "needs a finite value that is positive"},
        {"table:values=(0,1e39)", "'1e39' is not a finite number"},
        {"table:values=0,1", "expected key=value, not '1'"},
        {"table:values=(1,1.00000001)", "two finite values that differ as f32s"},
        {"table:values=(-1,0)", "needs a finite value that is positive"},
        {"nf4:bias=1", "no exponent"},
        {"nf4:nan=fn", "lists its NaNs among its values"},
        {"nf4:subnormals=no", "no subnormals"},
        {"nf4:overflow=clamp", "tables of finite values always saturate"},
        {"nf4:rule=even", "needs a float format"},
        {"e2m1:values=(0,1)", "only a table has values"},
        {"mxfp4:scale=(table:values=(1,2,4))", "has a NaN"},
        {"mxfp4:scale=(e4m3:rotate=2)", "not itself scaled"},
        {"mxint8:rule=even", "needs a float format"},
        {"mxint8:rule=minmax", "an integer with no bias"},
        {"mxfp4:rule=minmax", "an integer with no bias"},
        {"mxfp4:zeros=yes", "only integers have zero points"},
        {"int4:block=32,rule=minmax,zeros=no", "always has zero points"},
        {"int4:block=32,rule=minmax,peak=7", "whole range"},
        {"int4:zeros=yes", "scaling needs block"},
        {"mxfp4:zeros=supplied", "only integers have zero points"},
        {"int4:block=8,rule=absmax,zeros=yes", "needs rule=minmax or mse, not absmax"},
        {"e4m3:reciprocal=yes", "scaling needs block"},
        {"nvfp4:reciprocal=true", "the choices are yes, no"},
        {"nvfp4:rule=fit", "needs rule=absmax, not fit"},
        {"nvfp4:scale=f32", "no positive value below 2^-26"},
        {"nvfp4:peak=1e36", "finite in f32"},
        {"nvfp4:peak=(6,0)", "must be positive"},
        {"nvfp4:peak=(6,4,6.0)", "the peak 6 is given twice"},
        {"nvfp4:peak=(1,2,3,4,5,6,7,8,9)", "8 numbers at most"},
        {"nvfp4:min_scale=0", "must be positive"},
        {"nvfp4:min_scale=(1,2)", "1 number at most"},
        {"mxfp4:rotate=0", "a power of two up to 8192"},
        {"mxfp4:rotate=24", "a power of two up to 8192"},
        {"mxfp4:rotate=16384", "a power of two up to 8192"},
        {"mxfp4:rotate=4x4", "or Nx1"},
        {"f64:rotate=2", "take no keys"},
    };
    fpjit_spec *parsed = NULL;
    fpjit_error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        FAILS(fpjit_spec_parse(cases[i][0], &parsed, &error), FPJIT_ERROR_SPEC, cases[i][1]);
    FAILS(fpjit_spec_parse(NULL, &parsed, &error), FPJIT_ERROR_ARGUMENT, "text is NULL");
    cr_assert_null(parsed);
}

static fpjit_spec_info describe(const fpjit_spec *handle)
{
    fpjit_spec_info info = {.size = sizeof info};
    fpjit_error error;
    OK(fpjit_spec_describe(handle, &info, &error));
    return info;
}

Test(spec, knows_the_published_ranges)
{
    static const struct {
        const char *written;
        double lowest, largest, least_positive;
    } ranges[] = {{"e4m3", -448, 448, 0x1p-9},
                  {"float8_e4m3", -240, 240, 0x1p-9},
                  {"e4m3fnuz", -240, 240, 0x1p-10},
                  {"e5m2", -57344, 57344, 0x1p-16},
                  {"e2m1", -6, 6, 0.5},
                  {"e2m3", -7.5, 7.5, 0.125},
                  {"e3m2", -28, 28, 0.0625},
                  {"f16", -65504, 65504, 0x1p-24},
                  {"binary8p4se", -224, 224, 0x1p-10},
                  {"e8m0", 0x1p-127, 0x1p127, 0x1p-127},
                  {"mxint8", -2, 127. / 64, 1. / 64},
                  {"uint4", 0, 15, 1}};
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        fpjit_spec_info info = describe(spec_named(ranges[i].written));
        cr_expect(info.lowest == ranges[i].lowest && info.largest == ranges[i].largest &&
                      info.least_positive == ranges[i].least_positive,
                  "%s", ranges[i].written);
    }
    fpjit_spec_info mx = describe(spec_named("mxfp8_e5m2"));
    cr_expect(mx.block_rows == 1 && mx.block_columns == 32 && mx.scale_bytes == 1);
    cr_expect(mx.nan_code == 0x7e && mx.infinity_code == 0x7c && mx.largest_code == 0x7b);
    cr_expect_str_eq(mx.scale, "e8m0");
}

Test(spec, describes_tables_zero_points_and_rotations)
{
    static const float qlora[] = {-1,
                                  -0.6961928009986877F,
                                  -0.5250730514526367F,
                                  -0.39491748809814453F,
                                  -0.28444138169288635F,
                                  -0.18477343022823334F,
                                  -0.09105003625154495F,
                                  0,
                                  0.07958029955625534F,
                                  0.16093020141124725F,
                                  0.24611230194568634F,
                                  0.33791524171829224F,
                                  0.44070982933044434F,
                                  0.5626170039176941F,
                                  0.7229568362236023F,
                                  1};
    fpjit_spec_info nf4 = describe(spec_named("nf4"));
    cr_assert(nf4.table_size == 16 && nf4.bits == 4 && nf4.block_columns == 64);
    for (int code = 0; code < 16; code++)
        cr_expect_eq(nf4.table[code], qlora[code], "code %d", code);
    cr_expect(nf4.is_signed && nf4.has_zero && !nf4.has_negative_zero && !nf4.zero);
    cr_expect(nf4.lowest == -1 && nf4.largest == 1 && nf4.least_positive == qlora[8]);

    fpjit_spec_info wide = describe(spec_named("uint9:block=8,rule=minmax,rotate=4x1"));
    cr_expect(wide.has_zeros && !wide.has_tensor_scale && wide.zero_bytes == 2);
    cr_expect(wide.rotate_rows == 4 && wide.rotate_columns == 1);
    cr_expect_str_eq(wide.zero, "uint16");
    cr_expect_str_eq(describe(spec_named("int4:block=8")).zero, "int8");
    cr_expect(describe(spec_named("nvfp4")).has_tensor_scale);
}

Test(spec, every_legal_format_holds_only_f32_values)
{
    dice d = {2};
    for (int i = 0; i < 5000; i++) {
        spec type = roll_format(&d, (format_wish){1, 32, -1, -1, false, true});
        fpjit_spec *handle = NULL;
        cr_assert_eq(spec_export(&type, &handle, NULL), FPJIT_OK);
        fpjit_spec_info info = describe(handle);
        reference_format r = reference_format_of(&type.element);
        cr_assert(info.largest == reference_decode(&r, r.largest_code) &&
                      info.nan_code == r.nan_code && (float)info.largest == info.largest &&
                      (float)info.lowest == info.lowest &&
                      (float)info.least_positive == info.least_positive && isfinite(info.largest),
                  "%s", fpjit_spec_text(handle));
        fpjit_spec_free(handle);
    }
}

Test(spec, can_be_made_from_fields)
{
    fpjit_float_format fields = {.size = sizeof fields, .exponent_bits = 3, .mantissa_bits = 1};
    fpjit_spec *made = NULL;
    fpjit_error error;
    OK(fpjit_spec_from_format(&fields, &made, &error));
    cr_expect_str_eq(fpjit_spec_text(made), "e3m1");
    fpjit_spec_free(made);

    fields.bias = 5;
    FAILS(fpjit_spec_from_format(&fields, &made, &error), FPJIT_ERROR_ARGUMENT, "has_bias");
    fields.has_bias = true;
    fields.nan = FPJIT_NAN_FNUZ;
    fields.keys = "block=32, round=odd";
    OK(fpjit_spec_from_format(&fields, &made, &error));
    cr_expect_str_eq(fpjit_spec_text(made), "e3m1:bias=5,nan=fnuz,round=odd,block=32");
    fpjit_spec_free(made);

    fields.size = 0;
    FAILS(fpjit_spec_from_format(&fields, &made, &error), FPJIT_ERROR_ARGUMENT,
          "sizeof(fpjit_float_format)");
}

Test(spec, damaged_text_never_crashes)
{
    static const char letters[] = "e4m3:=,()xu-09 block";
    dice d = {3};
    int accepted = 0;
    for (int i = 0; i < 200000; i++) {
        char texts[][80] = {
            "e2m2:bias=3,round=stochastic,block=16x4,scale=(ue5m3:bias=20,nan=fn)",
            "table:values=(-1,0,0.5,3),block=8,peak=(3,2),min_scale=1e-3,rotate=4x1"};
        char *written = texts[i % 2];
        int last = (int)strlen(written) - 1;
        for (int k = roll(&d, 1, 4); k > 0; k--)
            written[roll(&d, 0, last)] = letters[roll(&d, 0, sizeof letters - 1)];
        spec type;
        fpjit_error error = {0};
        accepted += spec_parse(written, strlen(written), &type, &error) == FPJIT_OK;
        cr_assert(error.status == FPJIT_OK || error.message[0]);
    }
    cr_assert_gt(accepted, 0);
}

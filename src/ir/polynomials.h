/* The constants that define exp, log2, tanh and erf. Coefficients start with the constant term, and
 * are minimax fits for each result's relative error. Changing one changes users' bits. */
#ifndef FPJIT_IR_POLYNOMIALS_H
#define FPJIT_IR_POLYNOMIALS_H

/* (exp(r) - 1 - r) / r^2, for |r| up to ln(2) / 2. */
static const float exp_terms[] = {0x1.fffffcp-2F, 0x1.555492p-3F, 0x1.5558b0p-5F, 0x1.12398ap-7F,
                                  0x1.6a4d70p-10F};
/* (ln(1 + f) - f + f^2 / 2) / f^3, for 1 + f from sqrt(1/2) to sqrt(2). */
static const float log_terms[] = {0x1.555548p-2F,  -0x1.000006p-2F, 0x1.99a478p-3F,
                                  -0x1.555c4ap-3F, 0x1.233b70p-3F,  -0x1.fc278ap-4F,
                                  0x1.e6c212p-4F,  -0x1.de0a36p-4F, 0x1.1477e4p-4F};
/* (tanh(a) / a - 1) / a^2 by a^2, for a under TANH_SPLIT. */
static const float tanh_terms[] = {-0x1.555532p-2F, 0x1.1106fcp-3F, -0x1.b836f4p-5F, 0x1.5203f4p-6F,
                                   -0x1.7547e2p-8F};
/* erf(a) / a - 1 by a^2, for a under ERF_SPLIT; and -ln(1 - erf(a)) / a - 1 by a, up to ERF_END. */
static const float erf_terms[] = {0x1.06eba6p-3F,  -0x1.8126eep-2F, 0x1.ce1bf0p-4F,
                                  -0x1.b6a24ap-6F, 0x1.47c6c8p-8F,  -0x1.3c5e7cp-11F};
static const float erfc_terms[] = {0x1.076b72p-3F,  0x1.454064p-1F, 0x1.b26b9ap-4F,
                                   -0x1.82c7f8p-6F, 0x1.d3b416p-9F, -0x1.3f1fa4p-12F,
                                   0x1.3a427cp-17F};

#define TANH_SPLIT 0.625F
#define ERF_SPLIT 0.875F
#define ERF_END 4.0F
/* Past these, exp is 0 or infinite. */
#define EXP_LEAST (-104.0F)
#define EXP_MOST 89.0F
/* The first is short enough that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62ep-1F
#define LN2_LOW 0x1.0bfbe8p-15F
#define LOG2_E 0x1.715476p+0F
#define LOG2_E_LESS_1 0x1.c551dap-2F
#define SQRT_HALF 0x1.6a09e6p-1F

#endif

#include "codegen/cpu/emit.h"

#include "base/digest.h"

typedef struct module_emitter {
    writer w;
    const cpu_target *target;
} module_emitter;

static void visit_stage(void *argument, const cpu_step *step, const sweep *in, stage *at)
{
    (void)in;
    module_emitter *m = argument;
    emit_stage(&m->w, m->target, step->gemm, at);
}

cpu_source cpu_emit(const cpu_program *program, arena *memory)
{
    const cpu_target *target = program->target;
    cpu_source source = {.code = {.memory = memory}};
    module_emitter m = {{.out = &source.code, .constants.memory = memory}, target};
    text_append(&source.code, "target triple = \"%s\"\n\n", target->triple);

    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].gemm)
            emit_gemm_functions(&m.w, target, program->steps[i].gemm);
    cpu_program_visit(program, visit_stage, &m);
    text_append(&source.code, "%s", m.w.constants.data ? m.w.constants.data : "");

    text_append(&source.code,
                "attributes #0 = { nounwind \"target-cpu\"=\"%s\" \"target-features\"=\"%s\" "
                "\"prefer-vector-width\"=\"%d\" }\n"
                "!0 = !{i32 1}\n",
                target->llvm_cpu, cpu_target_features(target), 32 * target->lanes);
    digest hash = digest_extend((digest){0}, source.code.data, source.code.length);
    source.symbol = text_format(memory, "fpjit_%s", digest_spell(hash).digits);
    text_append(&source.code, "@%s = constant [%d x ptr] [", source.symbol,
                program->function_count);
    for (int i = 0; i < program->function_count; i++)
        text_append(&source.code, "%sptr @function%d", i ? ", " : "", i);
    text_append(&source.code, "]\n");
    return source;
}

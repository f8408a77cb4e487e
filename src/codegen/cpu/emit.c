#include "codegen/cpu/emit.h"

#include "base/digest.h"

typedef struct module_emitter {
    writer w;
    const cpu_target *target;
    digest *bodies; /* These two are by function. */
    int *twins;
} module_emitter;

/* Small vector loops often repeat, and each function costs LLVM milliseconds. */
static void visit_loop(void *argument, const cpu_step *step, vector_loop *at)
{
    module_emitter *m = argument;
    text *out = m->w.out;
    size_t start = out->length;
    emit_loop(&m->w, m->target, step->gemm, at);
    const char *body = strchr(out->data + start, '(');
    digest own = digest_extend_string((digest){0}, body);
    for (int i = 0; i < at->function; i++) {
        if (digest_equal(m->bodies[i], own)) {
            m->twins[at->function] = i;
            out->data[out->length = start] = '\0';
            return;
        }
    }
    m->bodies[at->function] = own;
}

cpu_source cpu_emit(const cpu_program *program, arena *memory)
{
    const cpu_target *target = program->target;
    cpu_source source = {.code = {.memory = memory}};
    module_emitter m = {
        {.out = &source.code, .constants.memory = memory, .declarations.memory = memory},
        target,
        ARENA_NEW(memory, digest, (size_t)program->function_count),
        ARENA_NEW(memory, int, (size_t)program->function_count)};
    for (int i = 0; i < program->function_count; i++)
        m.twins[i] = i;
    text_append(&source.code, "target triple = \"%s\"\n\n", target->triple);
    text_append(&m.w.declarations, "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)\n");

    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].gemm)
            emit_gemm_functions(&m.w, target, program->steps[i].gemm);
    cpu_program_visit(program, visit_loop, &m);
    text_append(&source.code, "%s%s", m.w.constants.data ? m.w.constants.data : "",
                m.w.declarations.data);

    text_append(&source.code,
                "attributes #0 = { nounwind \"target-cpu\"=\"%s\" \"target-features\"=\"%s\" "
                "\"prefer-vector-width\"=\"%d\" }\n"
                "!0 = !{i32 1}\n",
                target->llvm_cpu, target->llvm_features ? target->llvm_features : "",
                32 * target->lanes);
    digest hash = digest_extend((digest){0}, source.code.data, source.code.length);
    hash = digest_extend(hash, m.twins, (size_t)program->function_count * sizeof *m.twins);
    source.symbol = text_format(memory, "fpjit_%s", digest_spell(hash).digits);
    text_append(&source.code, "@%s = constant [%d x ptr] [", source.symbol,
                program->function_count);
    for (int i = 0; i < program->function_count; i++)
        text_append(&source.code, "%sptr @function%d", i ? ", " : "", m.twins[i]);
    text_append(&source.code, "]\n");
    return source;
}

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

void module_begin(writer *w, const cpu_target *target, cpu_source *source, arena *memory)
{
    *source = (cpu_source){.code = {.memory = memory}};
    *w = (writer){.out = &source->code, .constants.memory = memory, .declarations.memory = memory};
    text_append(w->out, "target triple = \"%s\"\n\n", target->triple);
    text_append(&w->declarations, "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)\n");
}

const char *module_end(writer *w, const cpu_target *target, const int *functions, int count)
{
    text_append(w->out, "%s%s", w->constants.data ? w->constants.data : "", w->declarations.data);
    text_append(w->out,
                "attributes #0 = { nounwind \"target-cpu\"=\"%s\" \"target-features\"=\"%s\" "
                "\"prefer-vector-width\"=\"%d\" }\n"
                "!0 = !{i32 1}\n",
                target->llvm_cpu, target->llvm_features ? target->llvm_features : "",
                32 * target->lanes);
    digest hash = digest_extend((digest){0}, w->out->data, w->out->length);
    hash = digest_extend(hash, functions, (size_t)count * sizeof *functions);
    const char *symbol = text_format(w->out->memory, "fpjit_%s", digest_spell(hash).digits);
    text_append(w->out, "@%s = constant [%d x ptr] [", symbol, count);
    for (int i = 0; i < count; i++)
        text_append(w->out, "%sptr @function%d", i ? ", " : "", functions[i]);
    text_append(w->out, "]\n");
    return symbol;
}

cpu_source cpu_emit(const cpu_program *program, arena *memory)
{
    const cpu_target *target = program->target;
    module_emitter m = {.target = target,
                        .bodies = ARENA_NEW(memory, digest, (size_t)program->function_count),
                        .twins = ARENA_NEW(memory, int, (size_t)program->function_count)};
    for (int i = 0; i < program->function_count; i++)
        m.twins[i] = i;
    cpu_source source;
    module_begin(&m.w, target, &source, memory);
    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].gemm)
            emit_gemm_functions(&m.w, target, program->steps[i].gemm);
    cpu_program_visit(program, visit_loop, &m);
    source.symbol = module_end(&m.w, target, m.twins, program->function_count);
    return source;
}

text cpu_emit_data(const cpu_target *target, const char *name, const char *data, size_t length,
                   arena *memory)
{
    static const char digits[] = "0123456789abcdef";
    char *escaped = ARENA_NEW(memory, char, 3 * length + 1);
    for (size_t i = 0; i < length; i++)
        memcpy(escaped + 3 * i,
               (char[]){'\\', digits[(uint8_t)data[i] / 16], digits[(uint8_t)data[i] % 16]}, 3);
    text out = {.memory = memory};
    text_append(
        &out,
        "target triple = \"%s\"\n@%s = constant [%zu x i8] c\"%s\"\n@%s_bytes = constant i64 %zu\n",
        target->triple, name, length, escaped, name, length);
    return out;
}

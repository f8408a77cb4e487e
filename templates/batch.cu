/* A batch in one launch. The host fills these in, as codegen/cuda/program.h describes. */
struct move {
    const i32 *indexes;
    i64 bytes;
    u32 every, lines, last_index, unused;
};

template <class ARGUMENTS> struct batch {
    u32 first, layers, draws, unused;
    move moves[sizeof(ARGUMENTS::planes) / sizeof(plane)];
};

template <int KEY_WORD, int PLANES, int WORDS>
INLINE launch<PLANES, WORDS> own_member(launch<PLANES, WORDS> a,
                                        const batch<launch<PLANES, WORDS>> &all)
{
    u32 member = all.first + blockIdx.z / all.layers;
    UNROLL for (int i = 0; i < PLANES; i++)
    {
        const move &m = all.moves[i];
        u32 steps = m.indexes ? m.indexes[member] : member;
        if (steps > m.last_index)
            __trap();
        a.planes[i].data += steps / m.every * m.bytes;
        a.planes[i].column_stride += steps % m.every * m.lines;
    }
    a.words[KEY_WORD] += member * all.draws;
    return a;
}

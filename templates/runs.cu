/* Codes between memory and patches. A patch lies in memory as runs: its rows, or its columns if
 * the plane lies across it, which is all that a transposition takes. A run is whole bytes, so no
 * two threads share one. */

struct run_shape {
    int count, length; /* What the matrix has of the patch: runs, and codes in each. */
    int bits, pitch;   /* Of a code; of a run in the buffer, in bytes. */
};

/* For ragged ends, odd strides and misaligned rows. It is a call, so that it compiles once. */
CALLED void move_bytes(u8 *memory, i64 row_stride, i64 column_stride, u8 *buffer, run_shape shape,
                       bool stores)
{
    int code_bytes = shape.bits % 8 ? 0 : shape.bits / 8,
        spare_bits = -shape.length * shape.bits & 7;
    int bytes = (shape.length * shape.bits + 7) / 8;
    ROLLED for (int run = 0; run < shape.count; run++, buffer += shape.pitch)
    {
        u8 *next = memory + run * row_stride;
        ROLLED for (int i = 0, in_code = 0; i < bytes; i++)
        {
            if (stores)
                *next = buffer[i] & 0xff >> (i == bytes - 1 ? spare_bits : 0);
            else
                buffer[i] = *next;
            next++;
            if (++in_code == code_bytes) {
                in_code = 0;
                next += column_stride - code_bytes;
            }
        }
    }
}

template <int COUNT> INLINE void copy_words(u32 *to, const u32 *from)
{
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = from[i];
}

/* PIECE is the size of one access, in bytes. */
template <class L, int BITS, bool ACROSS, int PIECE> struct runs {
    typedef typename holder<BITS>::lane type;
    typedef typename holder<(PIECE < 4 ? 8 * PIECE : 32)>::entry small_piece;
    static constexpr int bits = BITS, piece = PIECE;
    static constexpr bool is_across = ACROSS;
    static constexpr int count = ACROSS ? L::columns : L::rows;
    static constexpr int length = ACROSS ? L::rows : L::columns;
    static constexpr int bytes = length * BITS / 8, word_count = (bytes + 3) / 4;
    static_assert(length * BITS % 8 == 0 && bytes % PIECE == 0, "runs are whole pieces");
    u32 words[count][word_count] = {};

    INLINE type at(int h, int w) const
    {
        const u32 *word = &words[ACROSS ? w : h][(ACROSS ? h : w) * BITS / 32];
        int shift = (ACROSS ? h : w) * BITS % 32;
        if constexpr (BITS == 64)
            return word[0] | (u64)word[1] << 32;
        else
            return (shift + BITS > 32 ? __funnelshift_r(word[0], word[1], shift)
                                      : word[0] >> shift) &
                   ALL_LANES >> (32 - BITS);
    }

    template <class CELLS> INLINE void pack(CELLS &codes)
    {
        FOR_CELLS(CELLS, h, w)
        {
            u32 *word = &words[ACROSS ? w : h][(ACROSS ? h : w) * BITS / 32];
            int shift = (ACROSS ? h : w) * BITS % 32;
            word[0] |= (u32)codes.at(h, w) << shift;
            if (shift + BITS > 32)
                word[1] |= (u32)(codes.at(h, w) >> (32 - shift));
        }
    }

    static INLINE bool is_dense(const plane &p)
    {
        return BITS % 8 != 0 || p.column_stride == BITS / 8;
    }

    static INLINE u8 *start(const plane &p, const patch &at)
    {
        return p.data + at.row * p.row_stride + (u64)at.column / length * bytes;
    }

    INLINE void move_slowly(const plane &p, const patch &at, bool stores)
    {
        RARE;
        if (!at.holds(0, 0))
            return;
        u32 buffer[count][word_count];
        if (stores)
            copy_words<count * word_count>(buffer[0], words[0]);
        u8 *first =
            BITS % 8 ? start(p, at) : p.data + at.row * p.row_stride + at.column * p.column_stride;
        move_bytes(first, p.row_stride, p.column_stride, (u8 *)buffer,
                   {lesser(at.rows, count), lesser(at.columns, length), BITS, 4 * word_count},
                   stores);
        if (!stores)
            copy_words<count * word_count>(words[0], buffer[0]);
    }

    static INLINE void load_piece(const u8 *from, u32 *word, int shift)
    {
        if constexpr (PIECE == 16) {
            uint4 four = *(const uint4 *)from;
            word[0] = four.x, word[1] = four.y, word[2] = four.z, word[3] = four.w;
        } else if constexpr (PIECE == 8) {
            uint2 two = *(const uint2 *)from;
            word[0] = two.x, word[1] = two.y;
        } else {
            word[0] = (shift ? word[0] : 0) | (u32) * (const small_piece *)from << shift;
        }
    }

    static INLINE void store_piece(u8 *to, const u32 *word, int shift)
    {
        if constexpr (PIECE == 16)
            *(uint4 *)to = uint4{word[0], word[1], word[2], word[3]};
        else if constexpr (PIECE == 8)
            *(uint2 *)to = uint2{word[0], word[1]};
        else
            *(small_piece *)to = (small_piece)(word[0] >> shift);
    }

    template <bool STORES> INLINE void move(const plane &p, const patch &where)
    {
        patch at = where.turned<ACROSS>();
        if (!is_dense(p) || !is_aligned<PIECE>(p) || at.columns < length) {
            move_slowly(p, at, STORES);
            return;
        }
        u8 *first = start(p, at);
        UNROLL for (int run = 0; run < count; run++, first += p.row_stride)
        {
            if (run >= at.rows)
                continue;
            UNROLL for (int i = 0; i < bytes; i += PIECE)
            {
                if constexpr (STORES)
                    store_piece(first + i, &words[run][i / 4], i % 4 * 8);
                else
                    load_piece(first + i, &words[run][i / 4], i % 4 * 8);
            }
        }
    }

    INLINE void load(const plane &p, const patch &at)
    {
        move<false>(p, at);
    }

    template <class CELLS> INLINE void store(const plane &p, const patch &at, CELLS &codes)
    {
        pack(codes);
        move<true>(p, at);
    }

    /* Runs of odd sizes would go out byte by byte. But four neighbours have whole words between
     * them, and each stores those that start in its own run. */
    template <class CELLS>
    INLINE void store_in_fours(const plane &p, const patch &where, CELLS &codes)
    {
        static_assert(bytes > 2 && bytes % 4 != 0, "a word has bytes of two runs at most");
        pack(codes);
        u32 next[count];
        UNROLL for (int run = 0; run < count; run++) next[run] =
            __shfl_down_sync(ALL_LANES, words[run][0], ACROSS ? L::lanes_across : 1);

        patch at = where.turned<ACROSS>();
        int place = (ACROSS ? own_lane_down<L>() : own_lane_across<L>()) % 4;
        if (!is_dense(p) || !is_aligned<4>(p) || at.columns < (4 - place) * length) {
            move_slowly(p, at, true);
            return;
        }
        int skipped = -place * bytes & 3;
        u8 *first = start(p, at) + skipped;
        UNROLL for (int run = 0; run < count; run++, first += p.row_stride)
        {
            u32 joined[word_count + 1];
            copy_words<word_count>(joined, words[run]);
            joined[word_count - 1] |= next[run] << bytes % 4 * 8;
            joined[word_count] = next[run] >> (32 - bytes % 4 * 8);
            UNROLL for (int i = 0; i < word_count;
                        i++) if (run < at.rows &&
                                 (i < word_count - 1 || skipped < bytes % 4))((u32 *)first)[i] =
                __funnelshift_r(joined[i], joined[i + 1], 8 * skipped);
        }
    }
};

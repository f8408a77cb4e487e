/* Stores bytes that come in the launch's own argument, so that the host's copy need not last.
 * runtime/cuda/write.c declares the same struct. */

struct piece {
    u8 *to;
    u64 count;
    u8 bytes[4080];
};

extern "C" __global__ BOUNDS(256, 1) void fpjit_step_0(const __grid_constant__ piece p)
{
    ROLLED for (u32 i = threadIdx.x; i < p.count; i += 256) p.to[i] = p.bytes[i];
}

// The best class at each position of a tensor seen as (outer, LEAD + classes, inner).
// The macros come from gpu.py; `BestClass` in postprocess.py is the same thing in NumPy.

#if HALF
typedef unsigned short Score;
__device__ float widen(Score bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#else
typedef float Score;
__device__ float widen(Score value) { return value; }
#endif

extern "C" __global__ void best_class(
    const Score* scores, long long positions, long long channels, long long inner, INDEX* best, float* kept
) {
    long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= positions) return;
    scores += at / inner * channels * inner + at % inner;

    int winner = LEAD;
    float top = widen(scores[LEAD * inner]);
    for (int channel = LEAD + 1; channel < channels; channel++) {
        float score = widen(scores[channel * inner]);
        if (score > top) top = score, winner = channel;
    }
    best[at] = winner - LEAD;
    if (LEAD) {
        for (int channel = 0; channel < LEAD; channel++) kept[at * (LEAD + 1) + channel] = widen(scores[channel * inner]);
        kept[at * (LEAD + 1) + LEAD] = top;
    }
}

#include "target.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#if defined(__linux__)
#include <sys/auxv.h>

EXPORT bool paceline_neon_is_usable(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__ARM_FEATURE_DOTPROD)
EXPORT bool paceline_neon_is_usable(void) { return true; }
#endif

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define ISA neon
#define LANES 4
#define TILE_ROWS 8
#define BYTE_OFFSET 0
#include "layer.h"

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE bool any(ivec mask) { return vmaxvq_u32((uint32x4_t)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE ivec load_i8(const int8_t *source) { return (ivec)vmovl_s8(vld1_s8(source)); }

INLINE void store_low_bytes(int8_t *target, ivec x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vdup_n_s16(0)));
    memcpy(target, &bytes, LANES);
}

INLINE ivec look_up(const int8_t table[16], ivec bytes) {
    return (ivec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes);
}

INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)x);
}

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) { return dot_bytes(sums, weights, x); }

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    int16x4_t halves = vreinterpret_s16_s32(vdup_n_s32(x));
    sums = vmlal_lane_s16(sums, vmovn_s32(weights), halves, 0);
    return vmlal_lane_s16(sums, vshrn_n_s32(weights, 16), halves, 1);
}

#include "../kernels/all.h"
END_TARGET
#endif

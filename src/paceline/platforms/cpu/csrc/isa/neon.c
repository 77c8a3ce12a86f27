#if defined(__aarch64__)
#include <arm_neon.h>

#define ISA neon
#define LANES 4
#define TILE_ROWS 12
#include "layer.h"

EXPORT bool paceline_neon_is_usable(void) { return true; }

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE bool any(ivec mask) { return vmaxvq_u32((uint32x4_t)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE vec load_i16(const int16_t *source) { return vcvtq_f32_s32(vmovl_s16(vld1_s16(source))); }

#include "../kernels/all.h"
#endif

/* AVX-512 without VNNI, as on Skylake servers. */
#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

EXPORT bool paceline_avx512bw_is_usable(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
}

BEGIN_TARGET("avx512f,avx512dq,avx512bw,fma")
#define ISA avx512bw
#define BYTE_OFFSET 0
#define NARROW_NIBBLE_SUMS 1
#include "avx512.h"

typedef __m512i Register;
#define MM(name) _mm512_##name
INLINE Register with_signs(Register x, Register w) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
}
#include "without_vnni.h"

#include "../kernels/all.h"
END_TARGET
#endif

/* Stands in for the compiler's header, so that the AVX-512 layers run on any x86-64 processor. */
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/abs.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/setzero.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sub.h>
#include <simde/x86/avx512/test.h>
#include <simde/x86/f16c.h>

#undef BEGIN_TARGET
#undef END_TARGET
#define BEGIN_TARGET(features)
#define END_TARGET

/* SIMDe 0.7 gives this alias four parameters. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* SIMDe 0.7 lacks the conversions below at this width. */
static inline simde__m128i _mm512_cvtepi32_epi8(simde__m512i x) {
    int8_t bytes[16];
    for (int i = 0; i < 16; i++) bytes[i] = simde__m512i_to_private(x).i32[i];
    return simde_mm_loadu_si128(bytes);
}

static inline simde__m512 _mm512_cvtph_ps(simde__m256i x) {
    union {
        simde__m256i whole;
        simde__m128i halves[2];
    } in = {x};
    union {
        simde__m256 halves[2];
        simde__m512 whole;
    } out = {{simde_mm256_cvtph_ps(in.halves[0]), simde_mm256_cvtph_ps(in.halves[1])}};
    return out.whole;
}

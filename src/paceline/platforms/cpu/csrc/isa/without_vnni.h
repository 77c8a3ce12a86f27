/* The integer products of x86 layers that lack VNNI. Such a layer first defines
 *
 *   Register     its integer vector type
 *   MM(name)     the intrinsic of that width
 *   with_signs   the bytes of `x`, negated where those of `w` are negative */
#pragma once

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) {
    Register pairs = MM(maddubs_epi16)((Register)weights, (Register)x);
    return in_order((ivec)MM(add_epi16)((Register)sums, pairs));
}

INLINE ivec widen_sums(ivec sums) {
    return (ivec)MM(madd_epi16)((Register)sums, MM(set1_epi16)(1));
}

INLINE ivec spread_byte(uvec words, int byte) {
    static const int32_t FIRST_BYTES[16] = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    ivec places;
    memcpy(&places, FIRST_BYTES, sizeof places);
    Register four_times =
        MM(shuffle_epi8)((Register)words, (Register)((places + byte) * 0x01010101));
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    return (ivec)((Shorts)four_times >> 8);
}

INLINE ivec scale_sums(ivec sums, ivec factors) {
    return (ivec)MM(madd_epi16)((Register)sums, (Register)factors);
}

/* Sums of two products must fit in 16 bits, as they do for weights of up to 128. */
INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    Register w = (Register)weights, bytes = with_signs((Register)x, w);
    Register pairs = MM(maddubs_epi16)(MM(abs_epi8)(w), bytes);
    return in_order(sums + widen_sums((ivec)pairs));
}

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    return (ivec)((uvec)sums + (uvec)MM(madd_epi16)((Register)weights, MM(set1_epi32)(x)));
}

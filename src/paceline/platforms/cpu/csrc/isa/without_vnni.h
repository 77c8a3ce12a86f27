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

/* Sums of two products must fit in 16 bits, as they do for weights of up to 128. */
INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    Register w = (Register)weights, bytes = with_signs((Register)x, w);
    Register pairs = MM(maddubs_epi16)(MM(abs_epi8)(w), bytes);
    return in_order(sums + widen_sums((ivec)pairs));
}

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    return (ivec)((uvec)sums + (uvec)MM(madd_epi16)((Register)weights, MM(set1_epi32)(x)));
}

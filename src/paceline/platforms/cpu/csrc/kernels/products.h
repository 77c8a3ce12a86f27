/* The inner loops of `linear`: a tile of rows times one or more panels.
 *
 * Every sum is one chain over the inputs in order, whatever the tile's shape. That is why a row's
 * result does not depend on the other rows. */
#pragma once

#include "matrix.h"
#include "rounding.h"

typedef struct {
    const Matrix *matrix;
    const void *x; /* the first row: floats, twins, or blocks */
    int64_t terms; /* of those blocks */
    const char *panel;
    int64_t gap; /* bytes from each of the tile's panels to the next */
    /* Prefetching begins this many bytes into the panel, and moves by `step` at each step. */
    int64_t ahead, step;
} Tile;

/* How many steps a product takes through a panel. */
INLINE int64_t step_count(const Matrix *m, int64_t terms) {
    if (takes_blocks(m->format)) return terms * m->inputs / BLOCK_INPUTS;
    return ceil_div(m->inputs, pair_inputs(m->format));
}

INLINE void prefetch_step(const Tile *tile, int64_t ahead, int streams) {
    for (int64_t line = 0; line < tile->step; line += CACHE_LINE)
        UNROLLED for (int s = 0; s < streams; s++)
            prefetch(tile->panel, ahead + s * tile->gap + line);
}

/* sums[s * rows + r] is row r times the tile's panel s, of `streams`. */
INLINE void multiply_floats(Pair *sums, const Tile *tile, Format format, int rows, int streams) {
    const Matrix *m = tile->matrix;
    const char *pair = tile->panel;
    const float *x = tile->x, *end = x + m->inputs;
    int64_t inputs = m->inputs, gap = tile->gap, ahead = tile->ahead, step = tile->step;
    do {
        Pair scales[TILE_ROWS];
        if (format == FLOAT8) {
            UNROLLED for (int s = 0; s < streams; s++) scales[s] =
                scaled(load_scales(m, pair + s * gap), splat(FLOAT8_SHRINKAGE));
            pair += header_size(m);
        }
        UNROLL_BY(4) for (const float *stop = x + m->group_size; x < stop; x++) {
            UNROLLED for (int s = 0; s < streams; s++) {
                prefetch(tile->panel, ahead + s * gap);
                Pair w = format == FLOAT8 ? product(load_shrunken_f8(pair + s * gap), scales[s])
                                          : load_pair(format, pair + s * gap);
                accumulate(sums + s * rows, rows, x, inputs, w);
            }
            pair += pair_size(format);
            ahead += step;
        }
    } while (format == FLOAT8 && x < end);
}

INLINE void multiply_twins(Pair *sums, const Tile *tile, int rows, int streams) {
    const char *pair = tile->panel;
    int64_t words = tile->matrix->inputs / 2, gap = tile->gap, ahead = tile->ahead;
    UNROLL_BY(2) for (const uint32_t *x = tile->x, *end = x + words; x < end; x++) {
        UNROLLED for (int s = 0; s < streams; s++) {
            prefetch(tile->panel, ahead + s * gap);
            prefetch(tile->panel, ahead + s * gap + tile->step / 2);
            uvec first = (uvec)load(pair + s * gap);
            uvec second = (uvec)load(pair + s * gap + sizeof(vec));
            UNROLLED for (int r = 0; r < rows; r++) {
                Pair *own = sums + s * rows + r;
                uvec twins = (uvec){0} + x[r * words];
                own->first = dot_bfloat16s(own->first, first, twins);
                own->second = dot_bfloat16s(own->second, second, twins);
            }
        }
        pair += pair_size(BFLOAT16_TWINS);
        ahead += tile->step;
    }
}

INLINE ivec dot_in_format(Format format, ivec sums, ivec weights, ivec x) {
    return format == INT4 ? dot_nibbles(sums, weights, x) : dot_bytes(sums, weights, x);
}

/* dots[r] += `w` . the given word of x[r * stride] */
INLINE void accumulate_word(IntPair *dots, Format format, int rows, const Block *x, int64_t stride,
                            int word, IntPair w) {
    UNROLLED for (int r = 0; r < rows; r++) {
        ivec bytes = (ivec){0} + x[r * stride].words[word];
        dots[r].first = dot_in_format(format, dots[r].first, w.first, bytes);
        dots[r].second = dot_in_format(format, dots[r].second, w.second, bytes);
    }
}

INLINE IntPair nibbles(IntPair w, int shift) {
    return (IntPair){w.first >> shift & 0x0F0F0F0F, w.second >> shift & 0x0F0F0F0F};
}

#if NARROW_NIBBLE_SUMS
#define UNROLL_WORDS UNROLLED
#else
#define UNROLL_WORDS UNROLL_BY(2)
#endif

/* One block of each row, times the pairs of its inputs. The sums are exact. */
INLINE void dot_block(IntPair *dots, const Tile *tile, Format format, int rows, int streams,
                      const Block *x, int64_t stride, const char *pair) {
    bool is_narrow = NARROW_NIBBLE_SUMS && format == INT4; /* then the start comes last */
    UNROLLED for (int i = 0; i < rows * streams; i++) dots[i].first = dots[i].second =
        (ivec){0} + (is_narrow || !integer_offset(format) ? 0 : x[i % rows * stride].start);
    UNROLL_WORDS for (int word = 0; word < BLOCK_INPUTS / 4; word += pair_inputs(format) / 4) {
        UNROLLED for (int s = 0; s < streams; s++) {
            const char *words = pair + s * tile->gap;
            IntPair w = {load_ints(words), load_ints(words + sizeof(vec))}, *own = dots + s * rows;
            accumulate_word(own, format, rows, x, stride, word, format == INT4 ? nibbles(w, 0) : w);
            if (format == INT4)
                accumulate_word(own, format, rows, x, stride, word + 1, nibbles(w, 4));
        }
        pair += pair_size(format);
    }
    if (!is_narrow) return;
    UNROLLED for (int i = 0; i < rows * streams; i++) {
        dots[i].first = widen_sums(dots[i].first) + x[i % rows * stride].start;
        dots[i].second = widen_sums(dots[i].second) + x[i % rows * stride].start;
    }
}

/* sums[r] += dots[r] * scales * the scale of x[r * stride] */
INLINE void add_scaled_dots(Pair *sums, const IntPair *dots, int rows, const Block *x,
                            int64_t stride, Pair scales) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Pair both = scaled(scales, splat(x[r * stride].scale));
        sums[r].first = multiply_add(to_floats(dots[r].first), both.first, sums[r].first);
        sums[r].second = multiply_add(to_floats(dots[r].second), both.second, sums[r].second);
    }
}

/* Adds a block's dot products to the sums, by the header of their group. */
INLINE void scale_block(Pair *sums, const IntPair *dots, int rows, const Block *x, int64_t stride,
                        const Matrix *m, const char *header) {
    Pair scales = load_scales(m, header);
    add_scaled_dots(sums, dots, rows, x, stride, scales);
    if (!m->has_zeros) return;
    Pair shifts = scaled(product(load_zeros(m, header), scales), splat(-1));
    accumulate(sums, rows, &x->total, stride * (sizeof(Block) / sizeof(float)), shifts);
}

INLINE void multiply_integers(Pair *sums, const Tile *tile, Format format, int rows, int streams) {
    const Matrix *m = tile->matrix;
    const int64_t block_size = BLOCK_INPUTS / pair_inputs(format) * pair_size(format);
    int64_t stride = m->inputs / BLOCK_INPUTS * tile->terms, ahead = tile->ahead;
    int64_t skip = header_size(m), size = group_stride(m), term = 0;
    const char *header = tile->panel, *pair = header + skip;
    /* One flat loop: from nested ones, compilers hoist the weights and then spill them. */
    for (const Block *x = tile->x, *end = x + stride; x < end; x++, ahead += tile->step) {
        prefetch_step(tile, ahead, streams);
        IntPair dots[TILE_ROWS];
        dot_block(dots, tile, format, rows, streams, x, stride, pair);
        UNROLLED for (int s = 0; s < streams; s++) scale_block(
            sums + s * rows, dots + s * rows, rows, x, stride, m, header + s * tile->gap);
        if (++term < tile->terms) continue;
        term = 0;
        pair += block_size;
        if (pair < header + size) continue;
        header = pair;
        pair += skip;
    }
}

/* The shorts of a FLOAT4 word, in the order of `round_to_shorts`, are its values times this. */
#define FLOAT4_GROWTH 512.0f

/* dots[r] += the values in `word`, times words `first` to `first` + 3 of x[r * stride]. Each value
 * is looked up as a byte, and is then the high half of a short. A block's sum stays under 2^31. */
INLINE void dot_float4_word(ivec *dots, int rows, const Block *x, int64_t stride, int first,
                            uvec word) {
    typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
    UNROLLED for (int nibble = 0; nibble < 2; nibble++) {
        Shorts bytes = (Shorts)look_up(DOUBLED_FLOAT4, (ivec)(word >> 4 * nibble & 0x0F0F0F0F));
        ivec even = (ivec)(bytes << 8), odd = (ivec)(bytes & 0xFF00);
        UNROLLED for (int r = 0; r < rows; r++) {
            const int32_t *words = x[r * stride].words + first + nibble;
            dots[r] = in_order(dot_shorts(dots[r], even, words[0]));
            dots[r] = in_order(dot_shorts(dots[r], odd, words[2]));
        }
    }
}

/* One block of each row, times the two pairs that hold its inputs. */
INLINE void add_float4_block(Pair *sums, int rows, const Block *x, int64_t stride, const char *pair,
                             Pair scales) {
    UNROLLED for (int side = 0; side < 2; side++) {
        /* Or GCC would keep the first side's broadcasts for the second, on the stack. */
        if (rows > 1) __asm__ volatile("" : "+r"(x));
        ivec dots[TILE_ROWS] = {0};
        UNROLLED for (int i = 0; i < 2; i++) dot_float4_word(
            dots, rows, x, stride, 4 * i, (uvec)load(pair + (2 * i + side) * sizeof(vec)));
        UNROLLED for (int r = 0; r < rows; r++) {
            vec *sum = side ? &sums[r].second : &sums[r].first;
            vec both = (side ? scales.second : scales.first) * splat(x[r * stride].scale);
            *sum = multiply_add(to_floats(dots[r]), both, *sum);
        }
    }
}

INLINE void multiply_float4s(Pair *sums, const Tile *tile, int rows, int streams) {
    const Matrix *m = tile->matrix;
    int64_t stride = m->inputs / BLOCK_SHORTS, ahead = tile->ahead, gap = tile->gap;
    int64_t skip = header_size(m), size = group_stride(m);
    const char *header = tile->panel, *pair = header + skip;
    for (const Block *x = tile->x, *end = x + stride; x < end; x++, ahead += tile->step) {
        prefetch_step(tile, ahead, streams);
        UNROLLED for (int s = 0; s < streams; s++) add_float4_block(
            sums + s * rows, rows, x, stride, pair + s * gap, load_float4_scales(m, header + s * gap));
        pair += 2 * pair_size(FLOAT4);
        if (pair < header + size) continue;
        header = pair;
        pair += skip;
    }
    vec rest = splat(float4_shrinkage(m) / FLOAT4_GROWTH);
    UNROLLED for (int i = 0; i < rows * streams; i++) sums[i] =
        product(sums[i], scaled(load_pair(FLOAT32, header + i / rows * gap), rest));
}

/* `out` is [streams, rows, PANEL]. */
INLINE void multiply_tile(float *out, Tile tile, Format format, int rows, int streams) {
    Pair sums[TILE_ROWS] = {0};
    if (is_integer(format)) multiply_integers(sums, &tile, format, rows, streams);
    else if (format == FLOAT4) multiply_float4s(sums, &tile, rows, streams);
    else if (format == BFLOAT16_TWINS) multiply_twins(sums, &tile, rows, streams);
    else multiply_floats(sums, &tile, format, rows, streams);
    UNROLLED for (int i = 0; i < rows * streams; i++) store_pair(out + i * PANEL, sums[i]);
}

NOINLINE void multiply_one_panel(float *out, const Tile *tile, int rows) {
#define IN_FORMAT(format) multiply_tile(out, *tile, format, height, 1)
#define MULTIPLY(n)                                                                                \
    const int height = n;                                                                          \
    WITH_CONSTANT_FORMAT(tile->matrix->format, IN_FORMAT)
    WITH_CONSTANT_ROWS(rows, MULTIPLY);
#undef IN_FORMAT
}

/* Panels to multiply at once: enough to hide latency, if the registers can hold their sums. */
INLINE int streams_for(int rows) { return min(TILE_ROWS / rows, LANES < 16 ? 4 : 2); }

NOINLINE void multiply_several_panels(float *out, const Tile *tile, int rows) {
#define IN_FORMAT(format)                                                                          \
    if (streams_for(height) > 1) multiply_tile(out, *tile, format, height, streams_for(height))
    WITH_CONSTANT_ROWS(rows, MULTIPLY);
#undef IN_FORMAT
#undef MULTIPLY
}

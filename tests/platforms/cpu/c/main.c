/* One instruction set's kernels on odd shapes, against plain loops. test_c.py builds this. */
#include "attention_tests.h"
#include "expert_tests.h"
#include "ggml_tests.h"
#include "linear_tests.h"
#include "queue_tests.h"
#include "recurrent_tests.h"
#include "sampling_tests.h"
#include "vector_tests.h"

int main(void) {
    queue = paceline_queue_open(THREADS);
    test_calls_run_in_order_through_a_full_queue();
    test_waiting_begins_no_later_call_and_closing_drops_it();

    test_every_float16_widens();
    test_exponential();
    test_functions();
    test_rounding_keeps_zero_and_nan();
    test_shorts_hold_any_finite_range_and_their_products_fit();
    test_rounding_to_bfloat16();

    const Format formats[] = {FLOAT32, FLOAT16, BFLOAT16, FLOAT8,
                              INT8,    INT4,    FLOAT4,   BFLOAT16_TWINS};
    int num_formats = COUNT(formats);
#if defined(NATIVE_BFLOAT16_DOT) && !defined(SIMDE_NO_NATIVE)
    num_formats -= !paceline_avx512_has_bfloat16_dot();
#endif
    for (int i = 0; i < num_formats; i++) {
        for (int rows = 1; rows <= 45; rows += rows < 14 ? 1 : 15)
            for (int gated = 0; gated <= 1; gated++)
                test_linear(formats[i], rows, 1 + rand() % (rows < 7 ? 500 : 70), gated);
        test_linear(formats[i], 1, 1, false);
        for (int vocab = 1; vocab < 70; vocab += 17) test_embed(formats[i], vocab);
    }
    for (int centred = 0; centred <= 1; centred++) {
        test_normalize(1, 0, 1, centred);
        test_normalize(131, 0, 131, centred);
        test_normalize(40, 7, 19, centred);
    }
    test_float4_sums_do_not_overflow();
    for (int rows = 1; rows <= TILE_ROWS + 1; rows++)
        test_shorts(rows, 1 + rand() % 300, 1 + rand() % 200, rows % 2 ? BFLOAT16 : FLOAT32);
    test_shorts(2, 2 * SHORT_GROUP, 1, BFLOAT16);
    test_keep_columns();
    test_experts(2, 1, 1, 1);
    test_experts(2, 40, 3, 37);
    test_experts(45, 5, 2, 19);

    for (int narrow = 0; narrow <= 1; narrow++) {
        Format format = narrow ? INT16 : FLOAT32;
        Cache tiny = {NULL, format, 16, 1, 2, 0}, odd = {NULL, format, 32, 2, 22, 0};
        test_attention_with_the_largest_sums(odd);
        test_attention(tiny, 1, 2 * CHUNK_KEYS + 3, (Variant){2, INT32_MAX, 0, true, false});
        test_attention(odd, 6, CHUNK_KEYS + 4, (Variant){22, INT32_MAX, 0, true, false});
        test_attention((Cache){NULL, format, 256, 1, 70, 0}, 13, 19,
                       (Variant){70, INT32_MAX, 0, true, false});
        test_attention(tiny, 3, 2 * CHUNK_KEYS + 60, (Variant){2, CHUNK_KEYS + 7, 0, true, true});
        test_attention(odd, 2, CHUNK_KEYS + 40, (Variant){6, 5, 1.5, true, false});
        test_attention(tiny, 2, CHUNK_KEYS + 9, (Variant){0, INT32_MAX, 0, false, false});
    }

    test_short_conv(1, 1);
    test_short_conv(37, 3);
    for (int is_delta = 0; is_delta <= 1; is_delta++) {
        test_scan(is_delta, 1, 1, 1, 1, 2);
        test_scan(is_delta, 2, 4, 19, STRIP + LANES + 1, 4);
        test_scan(is_delta, 1, 3, 16, 2 * STRIP, 3);
    }

    const int vocabs[] = {1, 7, 33, 1003};
    for (int i = 0; i < COUNT(vocabs); i++) {
        int vocab = vocabs[i];
        test_truncate(vocab, 0, 0.9f, 0);
        test_truncate(vocab, 5, 1, 0);
        test_truncate(vocab, 0, 1, 0.2f);
        test_truncate(vocab, vocab / 2, 0.31f, 0.01f);
        for (int seed = 0; seed < 20; seed++) test_draw(vocab, seed / 8.0f);
        test_score(vocab, min(5, vocab));
        test_score(vocab, vocab);
        test_mask_and_penalties(vocab);
    }

    for (Format format = Q4_1; format <= IQ4_XS; format++) {
        for (int rows = 1; rows <= TILE_ROWS + 1; rows++) test_ggml(format, rows, false);
        test_ggml(format, 2, true);
    }
    test_quantize(Q4_K, 0.075);
    test_quantize(Q5_0, 0.043);
    test_quantize(Q6_K, 0.019);
    paceline_queue_close(queue);
    puts("passed");
}

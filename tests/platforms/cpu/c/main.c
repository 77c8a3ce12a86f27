/* One instruction set's kernels on odd shapes, against plain loops. test_c.py builds this. */
#include "attention_tests.h"
#include "linear_tests.h"
#include "queue_tests.h"
#include "sampling_tests.h"
#include "vector_tests.h"

int main(void) {
    queue = paceline_queue_open(THREADS);
    test_calls_run_in_order_through_a_full_queue();
    test_waiting_begins_no_later_call_and_closing_drops_it();

    test_every_float16_widens();
    test_exponential();
    test_the_cache_holds_any_finite_range();

    for (Format format = FLOAT32; format <= BFLOAT16; format++) {
        for (int rows = 1; rows <= 45; rows += rows < 14 ? 1 : 15)
            for (int gated = 0; gated <= 1; gated++)
                test_linear(format, rows, 1 + rand() % 40, 1 + rand() % (rows < 7 ? 900 : 70),
                            gated);
        test_linear(format, 1, 1, 1, false);
        test_embed_and_norm(format, 1, 1);
        test_embed_and_norm(format, 131, 35);
    }

    for (int narrow = 0; narrow <= 1; narrow++) {
        Format format = narrow ? INT16 : FLOAT32;
        test_attention((Cache){NULL, format, 16, 1, 2}, 1, 2 * CHUNK_KEYS + 3);
        test_attention((Cache){NULL, format, 32, 2, 22}, 6, CHUNK_KEYS + 4);
        test_attention((Cache){NULL, format, 256, 1, 70}, 13, 19);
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
    paceline_queue_close(queue);
    puts("passed");
}

"""Health, version and metrics."""

import paceline
from tests.server.launch import wait_for

HISTOGRAMS = """time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds
    request_time_per_output_token_seconds request_queue_time_seconds request_inference_time_seconds
    request_prefill_time_seconds request_decode_time_seconds request_prompt_tokens
    request_generation_tokens request_params_n request_params_max_tokens iteration_tokens_total"""


def test_status_routes(server):
    wait_for(server.is_idle)
    for method, path in [("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")]:
        assert server.http.request(method, path).status_code == 200
    assert server.http.get("/version").json() == {"version": paceline.__version__}
    assert server.http.get("/load").json() == {"server_load": 0}


def test_metrics_count_a_request(server, smollm):
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 0,
        "request_prompt_tokens_sum": 40,
        "request_generation_tokens_sum": 5,
        "request_params_max_tokens_sum": 5,
        **{f"{name}_count": 1 for name in HISTOGRAMS.split()},
        "inter_token_latency_seconds_count": 4,
        "iteration_tokens_total_count": 5,
    }
    wait_for(server.is_idle)
    labels = {"model_name": smollm, "engine": "0"}
    before = {name: server.metric(name, **labels) for name in expected}
    finished = server.metric("request_success_total", finished_reason="length")
    server.complete([777] * 40, max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name, **labels) - before[name] for name in expected} == expected
    assert server.metric("request_success_total", finished_reason="length") == finished + 1


def test_gauges_show_the_load(tight):
    assert tight.metric("cache_config_info", block_size="16", num_gpu_blocks="32") == 1
    body = {"prompt": [600] * 300, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with tight.http.stream("POST", "/v1/completions", json=body) as running:
        lines = running.iter_lines()
        next(lines)
        with tight.http.stream("POST", "/v1/completions", json=body | {"prompt": [601] * 300}):
            wait_for(lambda: tight.metric("num_requests_waiting") == 1)
            assert tight.metric("num_requests_running") == 1
            assert 0.5 < tight.metric("kv_cache_usage_perc") <= 1
    wait_for(tight.is_idle)

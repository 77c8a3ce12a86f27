from paceline.transcripts import Segment, Transcript


def test_a_models_text_stays_text_in_a_cue():
    window = {"seek": 0, "temperature": 0, "avg_logprob": 0, "compression_ratio": 1}
    text = " a <b> & c\n\n0:01 --> d"
    segment = Segment(start=59.996, end=3723.5, text=text, tokens=[], no_speech_prob=0, **window)
    transcript = Transcript("en", 4000, [segment])
    assert transcript.as_srt() == "1\n00:00:59,996 --> 01:02:03,500\na <b> & c 0:01 → d\n\n"
    cue = "00:00:59.996 --> 01:02:03.500\na &lt;b&gt; &amp; c 0:01 --&gt; d\n\n"
    assert transcript.as_vtt() == f"WEBVTT\n\n{cue}"

from dataclasses import replace
from html.parser import HTMLParser

from helpers import make_group
from trimtab.evaluation.results import Results
from trimtab.tracking.charts import curve
from trimtab.tracking.report import render_report

RECORDS = [
    {"iteration": 1, "success": 0.2, "validation_success": 0.1, "entropy": 0.0},
    {"iteration": 2, "success": 0.4, "validation_success": 0.5, "entropy": 0.0},
]
RECORDS[1]["events"] = [{"kind": "rollback", "text": "Restored <b>."}]


def test_the_warm_starts_validation_is_plotted_before_the_first_iteration():
    assert curve(RECORDS, "validation_success") == [(0, 0.1), (2, 0.5)]
    only = [RECORDS[0] | {"last_validation_success": 0.3}]
    assert curve(only, "validation_success") == [(0, 0.1), (1, 0.3)]


def test_model_text_stays_text():
    results = Results([make_group([1])])
    (episode,) = results.episodes
    hostile = [replace(episode, turns=(replace(episode.turns[0], reply="</pre><script>x"),))]
    evaluation = dict.fromkeys(("base", "sft", "rl"), results.summary()) | {
        "rl_vs_sft": results.gain_over(results),
        "observations": {"distinct": 1, "also_in_training": 0},
    }
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(render_report("<img>", evaluation, RECORDS, hostile, hostile))
    assert not {"script", "img", "b"} & set(tags)
    assert "</pre><script>x" in "".join(texts)
    assert "Restored <b>." in "".join(texts)
    assert tags.count("polyline") == 3

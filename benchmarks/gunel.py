"""One cell of Gunel et al.'s few-shot table, with roberta-base in place of roberta-large."""

from common import RESULTS, Results, arguments

from scl_finetune import compare

if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    config = RESULTS.parents[1] / "configs" / "gunel-few-shot.yaml"
    result = compare(config=config, model="roberta-base", data_dir=options.data, seeds=10)
    for seed, row in result.scores.iterrows():
        Results(options.results, "gunel").measure(row.to_dict, seed=seed)
    print(
        result.summary,
        "\nMean of the best 3 of 10:",
        {side: round(float(scores.nlargest(3).mean()), 4) for side, scores in result.scores.items()},
    )

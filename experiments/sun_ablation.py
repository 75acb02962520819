"""Sun et al. 2021, Fig. 2c: ABPML without its KL term, and with dropout."""

from ppl_meta.studies import Experiment, published, with_control, with_query_statistics

ABLATIONS = {
    "no KL; no dropout": ("No KL", {"objective": {"kl_weight": 0}}),
    "KL; no dropout": ("ABPML", {}),
    "KL; dropout keep=0.9": ("Dropout", {"encoder": {"dropout": 0.1}}),
    "KL; dropout keep=0.5": ("Dropout", {"encoder": {"dropout": 0.5}}),
}
ROWS = [
    row.changed(ABLATIONS[record["setting"]][0], **ABLATIONS[record["setting"]][1])
    for row, record in published("Fig. 2c")
]
EXPERIMENT = Experiment("sun_ablation", __doc__, with_control(with_query_statistics(ROWS)), "ABPML")

if __name__ == "__main__":
    EXPERIMENT.main()

from ppl_meta.cli import main

main(prog_name="ppl-meta")

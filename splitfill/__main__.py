from splitfill.cli import app

app(prog_name="splitfill")

from latentserve.service.cli import app

app(prog_name="latentserve")

from gatrack_cli.main import main

main(prog_name="gatrack")

from lookup_cli.cli.main import main

main()

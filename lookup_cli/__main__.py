from lookup_cli.commands.main import main

main()

from sublet_cli.main import main

main()

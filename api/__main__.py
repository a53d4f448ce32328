from kerndex.cli.main import main

main()

from kerndex.cli import main

main()

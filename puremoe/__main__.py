from puremoe.cli import main

main()

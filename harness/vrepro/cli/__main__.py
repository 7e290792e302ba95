from vrepro.cli import main

main()

from tools.estimate import main

main()

from dist_ad.cli import main

main()

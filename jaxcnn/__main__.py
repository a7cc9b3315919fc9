from jaxcnn.cli import main

main()

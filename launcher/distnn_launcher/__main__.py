from distnn_launcher.cli import main

main(prog_name="distnn")

# conda env create -f environment.yml, and then in that environment:
#   python book/glue/build.py                                    renders the book
#   JUPYTER_CONFIG_PATH=book/lab python book/glue/lab.py work    opens your copies of the chapters
name: tickcap
channels: [conda-forge]
dependencies:
  - python>=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .[book,lab,serve]

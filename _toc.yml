format: jb-book
root: book/index
parts:
  - caption: I Capture
    numbered: 1
    chapters:
      - file: notebooks/tick-data
      - file: notebooks/two-lines
      - file: notebooks/whose-clock
      - file: notebooks/arbitration
      - file: notebooks/raw-or-normalised
  - caption: II Store
    numbered: 1
    chapters:
      - file: notebooks/bytes-per-message
      - file: notebooks/ratio-against-speed
      - file: notebooks/partitioning
      - file: notebooks/asking-the-store
      - file: notebooks/keeping-everything
      - file: notebooks/the-options-feed
      - file: notebooks/retention
      - file: notebooks/your-own-capture
  - caption: III Serve
    numbered: 1
    chapters:
      - file: notebooks/gaps-and-reordering
      - file: notebooks/recovery
      - file: notebooks/inside-a-fast-handler
      - file: notebooks/fan-out
      - file: notebooks/conflation
      - file: notebooks/reconnect-storms
  - caption: IV Practise
    numbered: 1
    chapters:
      - file: notebooks/tutorial
      - file: notebooks/the-study-on-one-page
      - file: notebooks/build-the-capture
      - file: notebooks/build-the-handler
      - file: notebooks/weekend-problem
      - file: notebooks/interview-questions
      - file: book/teachers
  - caption: Reference
    chapters:
      - file: book/numbers
      - file: book/glossary
      - file: book/api
      - file: book/bibliography

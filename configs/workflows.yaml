# Several questions about one document, then a summary. See docs/workflows.md.
proxy_location: Disabled  # The gateways listen themselves.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: warmfront
    import_path: cluster.app:build
    args:
      gateway: {stream_keepalive: 15s}
      workflows:
        questions:
          inputs: [document, questions]
          configs:
            brief:
              max_tokens: 48
              temperature: 0
              constants: {style: Answer in one sentence.}
          steps:
            answers:  # The document comes first, so that it is read once for all the questions.
              for_each: questions
              config: brief
              messages:
                - {role: system, content: $document}
                - {role: user, content: $item $style}
            summary:
              config: brief
              messages:
                - {role: system, content: $document}
                - {role: user, content: "Sum up these findings. $style\n\n$answers"}
